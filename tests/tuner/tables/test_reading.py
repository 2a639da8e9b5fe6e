import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner.errors import InputError
from tuner.tables.reading import read_table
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
        CLEAN.replace("mp", "TP").replace("ok", "OK").replace("step_s", "Step s"),
    ],
)
def test_a_table_as_people_save_it(read, saved):
    assert read(saved) == read(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("hidden", "width", "line 1: the header lacks hidden"),
        ("status", "tp", "line 1: the column mp comes twice"),
        ("1.5", "1,5", "line 2: has 12 cells for 11 columns"),
        ("1.5", "nan", "line 2: step_s: "),
        ("A100,8", "A100,", "line 2: dp and gpus are both empty"),
        ("A100,8", "A100,7", "line 2: .* does not divide gpus 7"),
        (",4,64", ",,64", "line 2: layers: is empty"),
        ("ok", '"ok', "line 2: is not CSV"),
    ],
)
def test_an_error_names_the_file_the_line_and_the_column(read, old, new, message):
    with pytest.raises(InputError, match=rf"t\.csv, {message}"):
        read(CLEAN.replace(old, new))


@given(st.text(st.characters(categories=["L", "P", "S"]), min_size=1))
def test_what_is_written_reads_back_and_is_no_formula(read, note):
    (row,) = read(CLEAN)
    (again,) = read(to_csv([row.model_copy(update={"note": note})]))
    assert again.note == (f"'{note}" if note[0] in "=+-@" else note)
    assert again.model_copy(update={"note": ""}) == row
