import csv
import io
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner.errors import InputError
from tuner.importers.files import read_runs
from tuner.importers.pasted import read_pasted
from tuner.tables.reading import read_table, rows_in
from tuner.tables.writing import to_csv

CLEAN = "gpu,gpus,layers,hidden,heads,seq,mp,mbs,gbs,status,step_s\nA100,8,4,64,4,32,2,1,8,ok,1.5\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "t.csv"

    def rows_of(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path)

    return rows_of


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "; "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("1.5", "1.5,"),
        CLEAN.replace(",", " | "),
        f"```csv\n{CLEAN}```\n",
        CLEAN.replace("mp", "TP").replace("ok", "OK").replace("step_s", "Step s"),
    ],
)
def test_a_table_as_people_save_it(read, saved):
    assert read(saved) == read(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("hidden", "width", "line 1: the header lacks hidden"),
        ("gpu,gpus", "Runs, by gpu\n\ndevice,gpus", "line 3: the header lacks gpu"),
        ("status", "tp", "line 1: the column mp comes twice"),
        ("1.5", "1,5", "line 2: it has 12 cells, .* has 11. If '1,5' is one number"),
        ("1.5", '"1,500"', "line 2: under 'step_s', '1,500' may have .* Write 1.500 or 1500"),
        ("1.5", "1.5 ms", "line 2: under 'step_s', '1.5 ms' is not a number"),
        ("1.5", "nan", "line 2: step_s must be a finite number"),
        ("A100,8", "A100,", "line 2: dp and gpus are both empty"),
        ("A100,8", "A100,7", "line 2: .* does not divide gpus 7"),
        (",4,64", ",,64", "line 2: layers is empty"),
        ("ok", '"ok', "line 2: it has 10 cells, .* quotes"),
    ],
)
def test_an_error_names_the_file_the_line_and_the_column(read, old, new, message):
    with pytest.raises(InputError, match=rf"t\.csv, {message}"):
        read(CLEAN.replace(old, new))


def test_a_file_with_no_header_says_what_one_has(read):
    with pytest.raises(InputError, match="has no header with the columns gpu, layers"):
        read(CLEAN.replace(",", ":"))


def test_a_bare_decimal_comma_does_not_shift_a_row_into_its_blank_cells(read):
    text = CLEAN.replace("step_s", "step_s,mem_alloc_mib").replace("1.5", "1,5,")
    with pytest.raises(InputError, match="If '1,5' is one number"):
        read(text)
    assert "If '1,5' is one number" in read_pasted(text, "t")[0].reason


def test_a_quote_that_is_left_open_swallows_no_row(read):
    header, row = CLEAN.splitlines()
    rows = read(f'{header},note\n{row},"a\n{row},b\n{row},"c\nd"\n')
    assert [each.note for each in rows] == ["a", "b", "c d"]


HEADER = "gpu GPU_MEM_GIB gpus layers hidden seq mbs gbs step_s mem_alloc_mib note"
TITLES = ["Sweep of 28 April", "gpu: A100; seq: 2,048", "Results, by mbs", ""]


@given(
    st.lists(st.tuples(st.integers(1, 10**7), st.integers(1, 80_000), st.sampled_from(TITLES))),
    st.sampled_from(",;\t"),
    st.sampled_from([("", "."), (",", "."), ("", ","), (".", ","), ("\xa0", ",")]),
    st.lists(st.sampled_from(TITLES), max_size=2),
    st.booleans(),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_predict_and_import_read_the_same_runs_however_they_were_saved(
    tmp_path_factory, results, separator, marks, titles, has_sep_line, quoting, line_end, encoding
):
    # The first time shows the decimal mark, which a number such as 1,234 does not.
    wanted = [
        ("A100", 80, 8, 24, 2048, 4096, 2, 1024, ms / 1000, mib, note)
        for ms, mib, note in [(1500, 9000, ""), *results]
    ]
    local = {ord(","): marks[0], ord("."): marks[1]}
    rows = [[c if isinstance(c, str) else f"{c:,}".translate(local) for c in r] for r in wanted]
    text = io.StringIO()
    text.write(f"sep={separator}{line_end}" * has_sep_line)
    writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator=line_end)
    writer.writerows([*([title, "", ""] for title in titles), HEADER.split(), *rows])
    path = tmp_path_factory.getbasetemp() / "saved.csv"
    path.write_bytes(text.getvalue().encode(encoding))
    for runs in (read_table(path), [each.run for each in read_runs(path)]):
        assert [tuple(getattr(run, n) for n in HEADER.lower().split()) for run in runs] == wanted


# Reading makes some later characters plain, such as full-width digits.
@given(st.text(st.characters(categories=["L", "P", "S"], max_codepoint=0x2FF), min_size=1))
def test_what_is_written_reads_back_and_is_no_formula(read, note):
    (row,) = read(CLEAN)
    (again,) = read(to_csv([row.model_copy(update={"note": note})]))
    assert again.note == (f"'{note}" if note[0] in "=+-@" else note)
    assert again.model_copy(update={"note": ""}) == row


def test_rows_are_not_held_as_they_are_read(tmp_path):
    (path := tmp_path / "t.csv").write_text(CLEAN + CLEAN.partition("\n")[2] * 1999)
    rows = rows_in(path)
    next(rows)  # past the file's buffer
    tracemalloc.start()
    try:
        assert sum(1 for _ in rows) == 1999
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
