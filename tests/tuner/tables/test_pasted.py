import csv
import io
import re
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.ranks import ROOT
from tuner.errors import InputError
from tuner.importers.checking import ImportedRun, Skipped
from tuner.importers.files import read_runs
from tuner.importers.pasted import read_pasted
from tuner.tables.rows import Run
from tuner.tables.writing import markdown_table, to_cells, to_csv

TABLE = [
    [
        "#GPUs",
        "DP",
        "TP",
        "PP",
        "MBS",
        "GBS",
        "AC",
        "Max Mem (allocated)",
        "lantency (ms)",
        "Notes",
    ],
    ["8", "2", "4", "1", "2", "64", "Yes", "7875 MiB", "1250.5", "first try"],
    ["8", "2", "2", "2", "4", "64", "No", "12243 MiB (OOM)", "900.25", ""],
    ["8", "8", "1", "1", "1", "64", "No", "- MiB", "800", "fast"],
]


def runs(text):
    read = read_pasted(text, "t")
    assert all(isinstance(each, ImportedRun) for each in read), read
    return [each.run for each in read]


def saved(rows, separator):
    if separator in " |":
        return "\n".join(f" {separator} ".join(["", *row, ""]) for row in rows)
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(rows)
    return text.getvalue()


def test_cells_are_read_with_their_units_and_nothing_is_invented():
    first, out, last = runs(saved(TABLE, " "))
    assert first.model_dump(exclude_defaults=True) == {
        "gpus": 8,
        "dp": 2,
        "mp": 4,
        "pp": 1,
        "mbs": 2,
        "gbs": 64,
        "recompute": "full",
        "status": "ok",
        "step_s": 1.2505,
        "samples_per_s": 64 / 1.2505,
        "mem_alloc_mib": 7875,
        "note": "first try",
    }
    assert (out.status, out.step_s, out.samples_per_s) == ("oom", None, None)
    assert (last.mem_alloc_mib, last.step_s) == (None, 0.8)


@given(st.sampled_from(" |\t;,"), st.booleans(), st.booleans(), st.booleans(), st.booleans())
def test_however_it_was_saved(separator, has_commas, has_title, has_gaps, is_windows):
    rows = [[cell.replace(".", ",") if has_commas else cell for cell in row] for row in TABLE]
    width = len(rows[0])
    if has_gaps:
        rows.insert(2, [""] * width)
    if has_title:
        rows.insert(0, ["Sweep of 28 April", *[""] * (width - 1)])
    text = saved(rows, separator) + "\n\nIt seems to grow after logging?\n"
    text = "\ufeff" + re.sub(r"\r?\n", "\r\n", text) if is_windows else text
    assert runs(text) == runs(saved(TABLE, " "))


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("8 2 4 1 2 64 2048 Yes 1MiB 800 x", "11 cells, and the header on line 1 has 10"),
        ("8 2 4 1 2 64 Yes 800", "8 cells"),
        ("32 2 4 1 2 64 Yes 1MiB 800", "dp 2 x mp 4 x pp 1 is 8, and it has 32 GPUs"),
        ("8 2 4 1 3 64 Yes 1MiB 800", "gbs 64 is not a multiple"),
        ("8 2 4 1 2 64 Yes 1MiB 1,250", "decimal comma or a thousands comma"),
        ("8 2 4 1 2 64 Yes 1000 800", "has no unit"),
        ("8 2 4 1 2 64 2048 Yes 1MiB 800", "under 'AC'"),
        ("8 2 4 1 2 64 Yes 60 / 90 MiB 800", "has no unit"),
        ("8 2 4 1 2 64 Yes 1MiB 800-900", "is a range"),
        ("8 2 4 1 2 64 Yes - -", "no time"),
    ],
)
def test_a_doubtful_row_is_reported_with_its_line(row, reason):
    (skipped,) = read_pasted(f"{' '.join(TABLE[0])}\n\n{row}\n", "t")
    assert (skipped.line, reason in skipped.reason) == (3, True), skipped


def test_rows_under_a_header_that_is_not_known_are_not_read_under_the_last():
    read = read_pasted("mbs,gbs,step_s\n1,8,2.5\n\nyear,month,rain\n2,4,3.5\n", "t")
    assert [type(each) for each in read] == [ImportedRun, Skipped]


def test_a_column_for_each_build():
    text = """
    | V100 | old | new one |
    |---|---|---|
    | 1n8g_dp2_mp4_pp1_mbs16_gbs32_na1_l24 | 11002 MiB / 16 samples/s noisy | OOM |
    """
    old, new = runs(text)
    assert (old.build, old.gpu, old.gpus, old.layers, old.note) == ("old", "V100", 8, 24, "noisy")
    assert (old.step_s, old.mem_reserved_mib, new.build, new.status) == (2, 11002, "new one", "oom")


@pytest.mark.parametrize("text", ["=1+1", "<script>alert(1)</script>", "a | b_ *c*", '@x, "y"'])
def test_text_stays_text_and_comes_back(text):
    run = Run(case=text, status="ok", step_s=2, samples_per_s=4, mem_reserved_mib=100)
    assert not any(
        cell.startswith(("=", "@"))
        for row in csv.reader(to_csv([run]).splitlines())
        for cell in row
    )
    assert not re.search(r"(?<!\\)<", markdown_table(*to_cells([run])))
    assert runs(to_csv([run])) == runs(markdown_table(*to_cells([run]))) == [run]


PIECES = [
    *TABLE[0],
    *TABLE[1],
    "|",
    ",",
    ";",
    "\t",
    "\n",
    "\n",
    '"',
    "0",
    "1e99",
    "OOM",
    "/",
    "(",
    ".",
    *("   ", "\\\n", "|---|", "<table>", "<tr>", "<td rowspan=2>", "</table>", "TP/PP", "8xH100"),
    "<![",
]


@given(st.lists(st.sampled_from(PIECES), max_size=60))
def test_no_text_crashes_it(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "any.txt"
    path.write_text(" ".join(TABLE[0]) + "\n" + " ".join(pieces))
    with suppress(InputError):
        assert all(isinstance(each, ImportedRun | Skipped) for each in read_runs(path))


def shared(name):
    if not (path := ROOT.parent / "shared/tables" / name).exists():
        pytest.skip("the pasted tables are not beside this checkout")
    return path


@pytest.mark.parametrize(
    ("name", "count", "builds"),
    [
        ("dlperf_gpt_cases.txt", 22, 1),
        ("libai_vit_three_builds.md", 42, 3),
        ("speed_stats_run1.txt", 20, 2),
        ("speed_stats_run2.txt", 20, 2),
    ],
)
def test_real_tables(name, count, builds):
    found = runs(shared(name).read_text())
    assert (len(found), len({run.build for run in found})) == (count, builds)


def test_every_row_of_the_abci_sweeps_is_read_or_reported():
    text = shared("abci_sweeps.txt").read_text()
    read = read_pasted(text, "t")
    rows = [number for number, line in enumerate(text.splitlines(), 1) if line[:1].isdigit()]
    assert [each.line for each in read] == rows
    large = [each.run for each in read if isinstance(each, ImportedRun) and each.run.model == "13B"]
    best = min((run for run in large if run.gbs == 90 and run.has_run), key=lambda run: run.step_s)
    assert (best.mp, best.pp, best.mbs, best.step_s) == (4, 8, 2, 12.8)
    assert [run.status for run in large if run.mbs == 4] == ["oom"]


def one_row(headings, cells):
    """The run or the reason, under the settings of eight GPUs and 65,536 tokens a step."""
    text = f"| GPUs | gbs | seq | {headings} |\n| 8 | 64 | 1k | {cells} |"
    *_, last = (each for each in read_pasted(text, "t") if not getattr(each, "is_a_notice", False))
    return last.run if isinstance(last, ImportedRun) else last.reason


@pytest.mark.parametrize(
    ("headings", "cells"),
    [
        ("tokens/s/GPU", "4096"),
        ("TGS", "4096"),
        ("tokens/s", "4096 per GPU"),
        ("Throughput (per GPU)", "4 samples/s"),
        ("Throughput (K tokens/s)", "32.768"),
        ("time (s) | OOM?", "~2 | no"),
        ("time (s) | near OOM", "2 | no"),
        ("time (s) | notes", "2 | no OOM"),
        ("time (s) | CPU memory (GB) | ZeRO", "2 | 400 | ZeRO-1"),
        ("step time (s)", "2000 \xb1 30 ms"),
        ("step time (ms)", "2 s +/- 30 ms"),
        ("step time (s)", "~~3~~ **2**"),
        ("Iter time (avg over 20 steps)", "2 s"),
        ("mean step (s) | median step (s) | p99 step (s)", "2.5 | 2 | 9"),
        ("it/s | s/it", "0.51 | 2"),
        ("Step | Peak", "2000 ms | 80%"),
        ("step_time_s | token_mb | elapsed_s", "2 | 8192 | 60"),
        ("step time (s) | memory", "2 | 5 s"),
        ("train/train_samples_per_second | eval/samples_per_second", "32 | 90"),
        ("time (s) | Fused RoPE | notes", "2 | \u274c | no NaN"),
        ("stepTimeMs", "2000"),
        ("steptime (s)", "2"),
        ("tok_per_sec", "32,768"),
        ("tokens/s (K)", "32.768"),
        ("tokens/s/p", "4.096k"),
        ("每卡吞吐 (样本/秒)", "4"),
    ],
)
def test_each_of_these_is_a_step_of_two_seconds(headings, cells):
    run = one_row(headings, cells)
    assert (run.status, run.step_s, run.peak_mib) == ("ok", pytest.approx(2), None)


@pytest.mark.parametrize(
    ("headings", "cells"),
    [
        ("time (s) | OOM", "2 | yes"),
        ("time (s) | notes", "2 | 4/28, OOM after 3 steps"),
        ("time (s) | memory (GB)", "oom | >80"),
    ],
)
def test_each_of_these_ran_out_of_memory(headings, cells):
    assert one_row(headings, cells).status == "oom"


@pytest.mark.parametrize(
    ("headings", "cells", "reason"),
    [
        ("time per epoch (s)", "3600", "--column 'time per epoch (s)=COLUMN'"),
        ("fwd time (ms) | bwd time (ms)", "1 | 2", "no column"),
        ("Training time (s)", "3600", "no column"),
        ("setup time (s)", "30", "no column"),
        ("elapsed_s | token_mb", "30 | 8192", "no column"),
        ("gather (ms) | scatter (ms)", "3 | 4", "no column"),
        ("p90 step time (s) | p99 step time (s)", "3 | 4", "no column"),
        ("time (100 steps)", "200 s", "no column"),
        ("tokens/s per node", "32768", "no column"),
        ("step time (min)", "2", "no column"),
        ("step time", "2", "--column 'step time=step_ms'"),
        ("step time (s) | step time (s)", "2 | 2.1", "twice"),
        ("time (s) | notes", "2 | fixed the OOM", "speaks of OOM"),
        ("time (s) | notes", "2 | OOM with mbs 2", "speaks of OOM"),
        ("time (s) | notes", "2 | hangs after step 40", "speaks of a failure"),
        ("time (s)", "2 (diverged)", "speaks of a failure"),
        ("time (s) | loss", "2 | diverged", "speaks of a failure"),
        ("time (s) | Error", "2 | the loss is NaN", "speaks of a failure"),
        ("time (ms)", "1600 -> 1500", "is a range"),
    ],
)
def test_none_of_these_is_guessed_at(headings, cells, reason):
    assert reason in one_row(headings, cells)


@pytest.mark.parametrize("heading", ["Status", "Result", "Success"])
@pytest.mark.parametrize(
    ("cell", "status"),
    [
        *((cell, "ok") for cell in ("", "-", "OK", "True", "\u2705 works", "\u2713")),
        *((cell, "failed") for cell in ("NaN loss", "diverging", "hang", "crashed", "ok, hung")),
        *((cell, None) for cell in ("NaN", "False", "not ok", "ok but wrong loss", "segfault")),
    ],
)
def test_only_a_good_word_or_a_blank_is_ok(heading, cell, status):
    assert one_row(f"step_s | {heading}", f"2 | {cell}").status == status


def step_time_in(cell, separator="|"):
    rows = [["case", "mbs", "step_s", "notes"], ["a", "1", "2", "x"], ["b", "2", cell, "x"]]
    last = next(each for each in read_pasted(saved(rows, separator), "t") if each.line == 3)
    return last.run.step_s if isinstance(last, ImportedRun) else None


@pytest.mark.parametrize("separator", "|\t; ")
@pytest.mark.parametrize(
    "cell",
    [
        *(
            "1:30",
            "0:01:30.5",
            "1m30s",
            "1h",
            "1_000",
            "1.5e",
            "1e100",
            "1/2",
            "3x",
            "0x10",
            "1.2k",
        ),
        *(
            "1.2\xd710^3",
            "10\xb2",
            "1\xbd",
            "7\xb75",
            "1'30",
            "2+3",
            "1..2",
            "1.5 minutes",
            "9 \xb5s",
        ),
        *("2 million", "1.2\u4e07", "1\uff0c5", "1\u22122", "1.5 (min)", "12O5"),
    ],
)
def test_part_of_a_number_is_never_read(cell, separator):
    assert step_time_in(cell, separator) is None


@pytest.mark.parametrize(
    "cell",
    [
        *("1.2 x 10^3", "1 2345", "1 : 30", "1 \xbd", "1 to 2", "1 s 30", "12...", "12\u2026"),
        *("10<sup>3</sup>", "1<br>500", "2**10", "2 $\\times$ 4", "5 per epoch", "5 (ms)"),
        *("3 s/sample", "3 s / token", "9 for 100 steps", "1 fwd + 2 bwd", "1.5 vs 1.2"),
    ],
)
def test_nor_is_the_part_before_a_gap(cell):
    assert step_time_in(cell) is None


@pytest.mark.parametrize(
    "cell",
    [
        *("\uff17\uff0e\uff15", "\u0667\u066b\u0665", "7.5 \xb1 0.1", "7.5+/-0.1", "7.5(2)"),
        *("7.5\u2020", "7.5 (3 runs)", "7.5s, warm", "7.5 mean of 3", "75e-1", "7\u2009500 ms"),
    ],
)
def test_a_whole_number_is_read_beside_its_remark(cell):
    assert step_time_in(cell) == 7.5


@given(st.integers(1, 999), st.characters(categories=["L", "N", "P", "Sm"]), st.integers(1, 99))
def test_digits_that_a_sign_joins_are_not_cut_there(first, sign, second):
    if sign not in "([;!?*\xb1\u2020\u2021.,eE|" and not "\u2190" <= sign <= "\u27bf":
        assert step_time_in(f"{first}{sign}{second}") != first
