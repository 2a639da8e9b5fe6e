from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tuner.errors import InputError
from tuner.importers.checking import ImportedRun, Skipped
from tuner.importers.headings import Glossary, heading_of
from tuner.importers.pasted import read_pasted
from tuner.tables.case_names import columns_in_name
from tuner.tables.rows import Run

SAMPLES = Path(__file__).with_name("samples")
READINGS = yaml.safe_load(SAMPLES.with_suffix(".yaml").read_text())


def read(text, *columns):
    """The runs, and all that is said about them."""
    found = read_pasted(text, "t", Glossary.parse(columns))
    said = "\n".join(str(each) for each in found if isinstance(each, Skipped))
    return [each.run for each in found if isinstance(each, ImportedRun)], said


@pytest.mark.parametrize("name", sorted(path.name for path in SAMPLES.iterdir()))
def test_each_sample_gives_its_runs(name):
    runs, _ = read((SAMPLES / name).read_text(encoding="utf-8"))
    for run, wanted in zip(runs, READINGS[name], strict=True):
        assert run.model_dump(include=set(wanted)) == pytest.approx(wanted)


def markdown(rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def aligned(rows, pad=str.rjust):
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(pad, row, widths)) for row in rows)


def html(rows):
    return f"<table>{''.join('<tr><td>' + '<td>'.join(row) for row in rows)}</table>"


@settings(max_examples=60, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(1, 64), st.integers(1, 10**6), st.booleans()), min_size=1),
    st.sampled_from([markdown, aligned, html, lambda rows: aligned(rows, str.ljust)]),
    st.permutations(range(4)),
    st.booleans(),
)
def test_any_shape_gives_the_same_runs(runs, shape, order, is_transposed):
    rows = [["Model name", "Micro batch", "Step time (ms)", "Peak mem"]]
    rows += [["Toy 7B", str(n), f"{ms / 10:,}", "8 GiB" * has] for n, ms, has in runs]
    rows[1][3] = "8 GiB"
    rows = [[row[place] for place in order] for row in rows]
    found, _ = read(shape(list(zip(*rows, strict=True)) if is_transposed else rows))
    assert [(run.model, run.mbs, run.step_s) for run in found] == [
        ("Toy 7B", n, pytest.approx(ms / 10_000)) for n, ms, _ in runs
    ]


def test_each_of_tunes_columns_is_known_by_its_name():
    speeds = {"step_s", "samples_per_s"}
    assert {n for n in Run.model_fields if heading_of(n).field != n} == speeds


def test_a_markdown_header_ends_the_table_before_whatever_it_says():
    text = "| mbs | step_s |\n|-|-|\n| 1 | 2 |\n\n| 8 GPUs | 16 GPUs |\n|-|-|\n| 4 | 3 |"
    runs, said = read(text)
    assert ([run.mbs for run in runs], "line 5: no column" in said) == ([1], True)


def test_an_odd_cell_is_a_note_and_is_reported_once():
    runs, said = read("tp,gbs,step_s\nauto,4194304,2\nauto,8,3\n2,8,soon\n")
    assert [(run.mp, run.gbs, run.step_s) for run in runs] == [(None, None, 2), (None, 8, 3)]
    assert runs[0].note == "tp: auto; gbs: 4194304"
    assert "so a search takes mp as off (1 more like it)" in said
    assert "line 4: under 'step_s', 'soon' is not a figure" in said


def test_blanks_repeat_the_row_above_only_where_they_open_a_row():
    runs, said = read("AC,pp,tp,step_s\nyes,2,4,1\n,,2,2\nno,4,,3\nno,same,1,4\n")
    assert [(run.recompute, run.pp, run.mp) for run in runs] == [
        ("full", 2, 4),
        (None, 2, 2),
        ("none", 4, None),
        ("none", 4, 1),
    ]
    assert "line 3: under 'pp', a blank is read as '2'" in said
    assert "line 4: under 'tp', a blank is not known, so a search takes mp as off" in said


def test_a_bare_time_is_reported_and_a_row_of_ratios_is_no_run():
    runs, said = read("setup,time (s)\nold,4\nnew,2\nSpeedup,2\n")
    assert [run.case for run in runs] == ["old", "new"]
    assert "is read as one step's" in said


def test_an_average_is_no_run_and_a_struck_name_is_not_the_one_above():
    rows = [("a", "4"), ("~~b~~", "2"), ("**Average**", "3"), ("Speedup vs. a", "2")]
    runs, _ = read(markdown([("model", "step_s"), *rows]))
    assert [(run.model, run.step_s) for run in runs] == [("a", 4), ("", 2)]


def test_counts_that_no_column_keeps_are_notes():
    runs, _ = read("nodes,grad accum,gpus,gbs,step_s\n2,4,-,-,1\n2,4,16,64,1\n")
    assert [run.note for run in runs] == ["nodes: 2; grad accum: 4", ""]


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("TP2PP4", {"mp": 2, "pp": 4}),
        ("FSDP 8 + TP 2", {"mp": 2}),
        ("tp=2/dp=4", {"mp": 2, "dp": 4}),
        ("DeepSpeed-ZeRO3", {"zero": 3}),
        *((name, {}) for name in ("2tp4pp", "2 TP 4 PP", "tp2 vs tp4", "lora_ep3", "gbs4m", "L40")),
    ],
)
def test_settings_in_a_name(name, columns):
    assert columns_in_name(name, least=1) == columns


@pytest.mark.parametrize(
    ("heading", "cell", "target"),
    [
        ("Lap", "2000", "step_ms"),
        ("Lap (ms)", "2000", "step_s"),
        ("lap_ms", "2", "time (s)"),
        ("Lap", "2000 ms", "step_s"),
        ("wps", "1024", "tokens/s/gpu"),
        ("Words per GPU", "1024", "tokens_per_s"),
        ("a=b", "0.5", "it/s"),
    ],
)
@pytest.mark.parametrize("separator", ",|")
def test_a_column_says_what_a_heading_means(heading, cell, target, separator):
    text = f"gpus,Whole Lot,seq,time (s),{heading}\n8,16,1024,600,{cell}".replace(",", separator)
    (run,), _ = read(text, "whole lot=gbs", "time (s)=ignore", f"{heading}={target}")
    assert (run.gbs, run.step_s, run.note) == (16, 2, "")


def test_a_column_may_be_a_builds_and_have_spaces_in_a_table_of_words():
    runs, _ = read("Little Lot A B\n4 20 10", "Little Lot=mbs", "A=step_ms@x", "B=step_ms@y")
    assert [(run.mbs, run.build, run.step_s) for run in runs] == [(4, "x", 0.02), (4, "y", 0.01)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["Lot"], "must be HEADING=COLUMN"),
        (["Lot=mbz"], "'mbz' is not a column. Did you mean mbs"),
        (["Lot=mbs", "lot=gbs"], "given twice"),
    ],
)
def test_a_wrong_column_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        Glossary.parse(options)


@pytest.mark.parametrize(
    "text",
    [
        "| run | step (ms) |\n| a | 10 |\n| b | pending |\n| c | 8 |",
        "||old||new||\n| run | step ms | mem GB | step ms | mem GB |\n| a | 10 | 2 | 8 | 1 |",
        "| run | step time |\n|-|-|\n| | (ms) |\n| **Dense** | |\n| a | 10 |\n| b | 8 |",
        "| Metric | Unit | a | b |\n|-|-|-|-|\n| Step time | ms | 10 | 8 |",
        "    tp  step_ms\n0    1     10.0\n..  ..      ...\n99   2      8.0\n\n[100 rows]",
    ],
)
def test_lines_that_are_no_runs_cost_none(text):
    assert [run.step_s for run in read(text)[0]] == [0.01, 0.008]


@pytest.mark.parametrize(
    "text",
    [
        "  epoch                    =   1.0\n  train_steps_per_second   =   0.4\n",
        "gpus:        8\nstep time:   2 s\n",
        "epoch,batch,loss,batch time (s)\n0,1,2.5,0.3\n0,2,2.4,0.3\n",
    ],
)
def test_a_logs_own_lines_are_no_table_of_runs(text):
    assert read(text)[0] == []
