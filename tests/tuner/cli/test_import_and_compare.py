import json
import re

import pytest

from tests.support.jobs import make_job, make_spec, ran
from tests.support.program import status_of, tune
from tests.support.searches import Scripted
from tests.tuner.tables.test_pasted import shared
from tuner.cli.display.runs import read_and_report_skips
from tuner.errors import InputError
from tuner.importers.checking import ImportedRun
from tuner.importers.files import Hints
from tuner.importers.headings import Glossary
from tuner.importers.pasted import read_pasted
from tuner.results.comparison import Comparison
from tuner.results.sides import cases_of, sides_of
from tuner.store.folder import StudyFolder
from tuner.store.imported import add_imported, read_imported
from tuner.store.study import Study
from tuner.study.job_search import search_of
from tuner.tables.rows import Run

OLD = "dp mp pp mbs gbs step_s\n4 1 1 1 16 2.0\n1 2 2 2 16 1.0\n2 2 1 2 16 4.0\n4 1 1 3 16 1\n"
NEW = "dp mp pp mbs gbs step_s\n4 1 1 1 16 2.5\n1 2 2 2 16 0.8\n2 1 2 2 16 4.0\n"


def test_a_folder_joins_a_study_once_and_the_rest_is_reported(tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/t.txt").write_text(OLD)
    (tmp_path / "old/a.log").write_text('[tune] {"step_s": 2, "gbs": 8}\n')
    (tmp_path / "old/notes").write_text("nothing")
    for added in (4, 0):
        done = tune("import", "old", "--study", "s", "--json", cwd=tmp_path)
        assert f"Added {added} runs" in done.stderr
    assert "old/t.txt, line 5: gbs 16 is not a multiple" in done.stderr
    assert "old/notes: it has no step time" in done.stderr
    assert [json.loads(line)["samples_per_s"] for line in done.stdout.splitlines()] == [4, 8, 16, 4]
    study = status_of(tmp_path / "s")
    assert ([t["source"] for t in study["trials"]], study["best"]) == (["imported"] * 4, None)


@pytest.mark.parametrize("sampler", ["guided", "random"])
def test_the_fastest_import_is_measured_first_and_wins_only_if_it_is_fast_here(sampler):
    claim = Run(dp=1, mp=2, pp=2, mbs=2, gbs=16, status="ok", step_s=0.01, samples_per_s=1600)
    other_model = claim.model_copy(update={"hidden": 64, "mbs": 1, "samples_per_s": 9999})
    in_doubt = claim.model_copy(update={"status": None, "mbs": 4, "samples_per_s": 9999})
    job, study = (
        make_job(make_spec(budget={"trials": 6, "min_gain": 0}), sampler=sampler),
        Study.in_memory(),
    )
    search = search_of(job, study, print, imported=[other_model, in_doubt, claim])
    search.run(Scripted(lambda trial: ran(9 if trial.number == 0 else 1)), print)
    assert str(study.trials()[0].layout) == "dp1 mp2 pp2 mbs2 gbs16"
    assert search.ranking_of(study.trials()).best.layout != study.trials()[0].layout


def test_an_import_moves_the_guided_samplers_choice():
    def first_choice(imported):
        job, study = make_job(make_spec(budget={"trials": 1}), memory_mib=36), Study.in_memory()
        search_of(job, study, print, imported=imported).run(Scripted(lambda trial: ran(1)), print)
        return study.trials()[0].layout

    usual = first_choice([])
    assert first_choice([Run(**usual.as_dict(), status="oom")]) != usual


def test_compare_lists_lone_cases_and_is_a_gate(tmp_path):
    (tmp_path / "old").write_text(OLD)
    (tmp_path / "new").write_text(NEW)
    text = tune("compare", "new", "old", "--min-ratio", 0.75, cwd=tmp_path).stdout
    assert "Relative speed: 0.80 (= 2000.0 ms / 2500.0 ms)" in text
    assert "Only in new:\n  dp2 mp1 pp2 mbs2 gbs16" in text
    failed = tune("compare", "new", "old", "--min-ratio", 0.9, "--markdown", cwd=tmp_path, status=1)
    assert "dp4 mp1 pp1 mbs1 gbs16: 0.800" in failed.stderr


def compared(new, old):
    sides = sides_of({"new": new, "old": old}, ())
    return Comparison(list(sides), cases_of(sides))


def test_noise_excuses_a_small_loss_and_running_out_of_memory_is_none():
    def timed(*times):
        return [Run(mbs=1, step_s=step_s) for step_s in times]

    assert compared(timed(1.1), timed(1.0)).below(0.95)
    noisy = compared(timed(1.0, 1.1, 1.3), timed(0.9, 1.0, 1.2))
    assert (noisy.ratios[0].is_within_noise, noisy.below(0.95), noisy.outliers) == (True, [], [])
    assert compared([Run(mbs=1, status="oom")], timed(1.0)).below(0.1)


def pasted(text, *columns):
    read = read_pasted(text, "t", Glossary.parse(columns))
    return [each.run for each in read if isinstance(each, ImportedRun)]


def test_rows_that_differ_in_an_unread_column_are_not_taken_for_repeats():
    def ratios(*columns):
        new, old = (pasted(f"model,bs,step_s\nx,4,{t}\nx,8,3\n", *columns) for t in (1, 2))
        return [ratio.value for ratio in compared(new, old).ratios]

    with pytest.raises(InputError, match=r"differ in 'bs'.* --column bs=case"):
        ratios()
    assert ratios("bs=case") == ratios("bs=mbs") == [2, 1]
    assert ratios("bs=ignore") == [1.25]


def test_rows_that_differ_in_any_setting_are_kept_apart():
    new, old = (pasted(f"model,gpu,step_s\nx,A100,{t}\nx,H100,3\n") for t in (1, 2))
    found = {ratio.case: ratio.value for ratio in compared(new, old).ratios}
    assert found == {"x [gpu=A100]": 2, "x [gpu=H100]": 1}


@pytest.mark.parametrize(
    ("old", "new", "is_the_same"),
    [
        ({"mbs": 1, "status": "oom", "note": ": 0"}, {"mbs": 1, "status": "oom"}, True),
        ({"step_s": 2, "note": "bs: 4"}, {"step_s": 2, "mbs": 4}, True),
        ({"samples_per_s": 4, "note": "B: 8"}, {"samples_per_s": 4, "gbs": 8, "step_s": 2}, True),
        ({"step_s": 2, "case": "**TP2**"}, {"step_s": 2, "case": "TP2", "mp": 2}, True),
        ({"step_s": 2, "build": "Step"}, {"step_s": 2, "mem_alloc_mib": 9}, True),
        ({"step_s": 2, "note": "a"}, {"step_s": 2.1, "note": "a"}, False),
        ({"step_s": 2, "mbs": 1}, {"step_s": 2, "mbs": 1, "zero": 1}, False),
        ({"step_s": 2, "build": "main"}, {"step_s": 2, "build": "nightly"}, False),
        ({"status": "oom", "case": "a"}, {"status": "oom", "case": "a + b"}, False),
    ],
)
def test_a_row_that_is_read_better_takes_its_own_place(tmp_path, old, new, is_the_same):
    folder = StudyFolder(tmp_path / "s")
    old, new = Run(**old, source="imported"), Run(**new, source="imported")
    added = [add_imported(folder, [run]) for run in (old, new, new)]
    assert (added, read_imported(folder)) == (
        ([1, 0, 0], (new,)) if is_the_same else ([1, 1, 0], (old, new))
    )


def test_the_cells_that_libais_author_marked_are_outliers():
    found = json.loads(tune("compare", shared("libai_vit_three_builds.md"), "--json").stdout)
    marks = {each["value"]: each["mark"] for each in found["outliers"]}
    assert (marks[978.03], marks[454.2]) == ("high", "low")
    assert len(marks) < 42 / 5


def test_the_speed_stats_give_their_own_ratios():
    path, pattern = shared("speed_stats_run1.txt"), r"Relative speed: .*"
    stated = [line.replace("ms", " ms") for line in re.findall(pattern, path.read_text())]
    assert re.findall(pattern, tune("compare", path).stdout) == stated


def test_compare_takes_what_the_user_says_of_a_table_and_a_log(tmp_path):
    (tmp_path / "new.log").write_text("lap took 2.0 s\n" * 5)
    (tmp_path / "old.csv").write_text("gpus,Lap\n8,3000\n")
    hints = "--column", "Lap=step_ms", "--step-time", r"took ([\d.]+) s"
    text = tune("compare", "new.log", "old.csv", *hints, cwd=tmp_path).stdout
    assert "Relative speed: 1.50" in text


@pytest.mark.parametrize(
    ("text", "step_time", "columns", "message"),
    [
        ("mbs,Lap\n1,2\n", None, ["Lip=step_s"], "no table has the heading 'Lip'.*'Lap'"),
        ("a lap was done\n", None, [], "--step-time .* --column "),
        ("a lap was done\n", "lap", [], "--step-time: needs a group"),
        ("a lap was done\n", "(", [], "--step-time: is no regular expression"),
    ],
)
def test_what_cannot_be_read_names_the_option(tmp_path, text, step_time, columns, message):
    (tmp_path / "t").write_text(text)
    with pytest.raises(InputError, match=message):
        read_and_report_skips([tmp_path / "t"], Hints.parse(step_time, columns))
