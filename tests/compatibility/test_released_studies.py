"""Studies, specs and scripts of release 060790d, and in `race` a study of 684a1b6."""

import hashlib
import json
import shlex
from pathlib import Path

import pytest

from tests.support.jobs import ran
from tests.support.searches import Scripted
from trials import arguments
from tuner.adapters.registry import problem_of, problem_of_job
from tuner.adapters.specs import load_spec
from tuner.results.notes import notes
from tuner.results.ranking import read_ranking
from tuner.search.loop import Proposal, SearchEnd
from tuner.space.enumeration import enumerate_layouts
from tuner.store.compatibility import as_begun, refuse_changes
from tuner.store.folder import StudyFolder
from tuner.store.imported import read_imported
from tuner.store.study import Study
from tuner.study.job_search import search_of
from tuner.study.session import run_study

STUDIES = ("builtin", "megatron", "template")


def digest(space):
    names = "\n".join(map(str, space))
    return f"{len(space)} {hashlib.sha256(names.encode()).hexdigest()}\n"


def assert_holds(now, before, path=()):
    """Every value of `before` is in `now`, which may have more keys."""
    if isinstance(before, dict):
        for key, value in before.items():
            assert_holds(now[key], value, (*path, key))
    else:
        assert now == before, path


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_keeps_every_setting_when_it_is_saved_again(name):
    folder = StudyFolder(Path(name))
    before = json.loads(folder.settings.read_text())
    folder.write_job(folder.read_job())
    assert_holds(json.loads(folder.settings.read_text()), before)


def test_imported_runs_keep_every_column():
    folder = StudyFolder(Path("builtin"))
    before = json.loads(folder.imported.read_text())["runs"]
    for run, stored in zip(read_imported(folder), before, strict=True):
        assert_holds(run.model_dump(), stored)


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_and_its_spec_have_their_old_space(name):
    job, expected = StudyFolder(Path(name)).read_job(), Path(name, "layouts.txt").read_text()
    assert digest(enumerate_layouts(problem_of_job(job))) == expected
    spec = load_spec(f"{name}.yaml", gpus=job.gpus)
    assert digest(enumerate_layouts(problem_of(spec, job.gpus, job.gpus_per_node))) == expected


@pytest.mark.parametrize("name", STUDIES[:2])
def test_a_study_goes_on_with_a_new_layout_and_its_old_trials(name):
    folder = StudyFolder(Path(name))
    job, study = folder.read_job(), Study.open(folder)
    before = study.trials()
    search = search_of(job, study, lambda _: None, imported=read_imported(folder))
    move = Proposal(search.pool.candidates(before).untried, "search")
    search.try_one(move, Scripted(lambda trial: ran(1)), lambda _: None)
    *old, new = Study.open(folder).trials()
    assert old == before
    assert new.measurement
    assert new.layout in set(search.pool.space) - {trial.layout for trial in before}


@pytest.mark.parametrize(
    ("name", "best", "speeds", "speedup"),
    [
        ("builtin", 20, [292.0, 283.9, 255.5], 1.1429),
        ("megatron", 13, [18186.3, 17694.7, 17177.6, 16367.6], 1.1111),
        ("template", 3, [8.2, 8.0], None),
        ("race", 3, [15.9, 15.7, 10.6], 1.5027),
    ],
)
def test_a_finished_study_keeps_its_winner_and_speeds_and_needs_no_repeat(
    name, best, speeds, speedup
):
    """The figures are those that its own release gave."""
    folder = StudyFolder(Path(name))
    ranking = read_ranking(folder)
    verdict = ranking.verdict
    assert ranking.best.number == best
    assert [round(each.tokens_per_s.value, 1) for each in verdict.results] == speeds
    assert (verdict.speedup and round(verdict.speedup.value, 4)) == speedup
    job = ranking.job.model_copy(update={"spec": ranking.job.spec.overridden(trials=3)})
    assert isinstance(search_of(job, Study.open(folder), print).next_proposal(), SearchEnd)


def rewrite(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_the_winner_is_the_one_that_its_release_named_and_not_todays():
    folder = StudyFolder(Path("tie"))
    ranking = read_ranking(folder)
    assert (ranking.best.number, ranking.best.layout.mbs) == (3, 1)
    folder.script.unlink()
    assert read_ranking(folder).verdict.winner.trial.layout.mbs == 2


@pytest.mark.parametrize(("name", "best"), [("tie", 3), ("two-finalists", 5)])
def test_a_resume_runs_nothing_and_moves_the_winner_into_the_journal(name, best):
    folder = StudyFolder(Path(name))
    job, trials = folder.read_job(), read_ranking(folder).trials
    assert isinstance(search_of(job, Study.open(folder), print).next_proposal(), SearchEnd)
    folder.script.unlink()
    assert run_study(job, folder, lambda _: None).ranking.best.number == best
    assert f", trial {best}\n" in folder.script.read_text()
    assert (read_ranking(folder).best.number, read_ranking(folder).trials) == (best, trials)


def test_a_winner_that_is_slower_by_todays_figures_says_so():
    folder = StudyFolder(Path("race"))
    slowest = read_ranking(folder).verdict.results[-1].trial
    folder.script.write_text(f"# Study:    t in fp32, trial {slowest.number}\n")
    ranking = read_ranking(folder)
    assert ranking.best == slowest
    assert not any(each.is_tied for each in ranking.verdict.results)
    assert "keeps the winner that it named" in " ".join(notes(ranking))


def test_a_final_that_was_cut_short_names_no_winner():
    rewrite(Path("tie/launch.sh"), ", over 2 runs", "")
    Path("race/launch.sh").write_text("# Study:    t in fp32, trial 3\n# NOT CONFIRMED: the\n")
    assert [read_ranking(StudyFolder(Path(name))).verdict for name in ("tie", "race")] == [None] * 2


@pytest.mark.parametrize("name", STUDIES)
def test_its_spec_run_again_is_the_same_study_with_the_same_criteria(name):
    folder = StudyFolder(Path(name))
    stored = folder.read_job()
    spec = load_spec(f"{name}.yaml", gpus=stored.gpus)
    if spec.trainer:  # its folder and its Python were another machine's
        place = stored.spec.trainer.model_dump(include={"directory", "command"})
        spec = spec.model_copy(update={"trainer": spec.trainer.model_copy(update=place)})
    again = as_begun(stored.model_copy(update={"spec": spec}), stored)
    refuse_changes(folder, stored, again)
    assert again.spec.criteria == stored.spec.criteria


def test_the_trainer_takes_the_flags_of_an_exported_script():
    words = shlex.split(Path("builtin/launch.sh").read_text().split("-m trials")[1].split(")")[0])
    layout = arguments.parse(words[:-4], 4).layout  # the last are files that the script writes
    assert (layout.mp, layout.cp, layout.zero, layout.sequence_parallel) == (2, 2, 1, True)
