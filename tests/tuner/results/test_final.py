"""Finals of stated rounds, through the real loop. Each layout is known by its micro-batch size."""

import re
from dataclasses import replace

import pytest

from tests.support.jobs import gpu_job, make_job, make_spec, ran
from tests.support.searches import run_search
from tuner.records import Measurement, Outcome, Result
from tuner.results.notes import notes, warnings
from tuner.results.ranking import Ranking
from tuner.store.study import Study


def job_with(mbs=(1, 2, 4), **changes):
    knobs = {"dp": 1, "mbs": list(mbs), "recompute": "none"}
    spec = make_spec(knobs=knobs, **{"final": {"finalists": 3, "rounds": 2}} | changes)
    return make_job(spec, gpus=1, sampler="grid", memory_mib=100)


def script(search_s, final_s=None, peaks=None):
    def result(trial):
        mbs, is_search = trial.layout.mbs, trial.phase == "search"
        step_s = (search_s if is_search else final_s or search_s)[mbs]
        if isinstance(step_s, Outcome):
            return Result(step_s)
        source = "extrapolated" if is_search else "measured"
        return ran(step_s, peak_mib=(peaks or {}).get(mbs, 50), source=source)

    return result


def confirmed(ranking):
    return [trial.layout.mbs for trial in ranking.trials if trial.phase == "confirm"]


def test_a_lucky_search_time_does_not_win():
    ranking, _ = run_search(job_with(), script({1: 0.97, 2: 1, 4: 2}, {1: 1.1, 2: 1}))
    assert confirmed(ranking) == [1, 2, 2, 1], "in turns, and without the hopeless one"
    assert (ranking.best.layout.mbs, ranking.best.phase) == (2, "confirm")
    assert warnings(ranking) == []


def test_a_tie_is_called_one_and_goes_to_the_lower_peak():
    ranking, _ = run_search(job_with(), script({1: 1.003, 2: 1, 4: 1.04}, peaks={1: 40, 4: 10}))
    assert [(p.layout_result.layout.mbs, p.is_tied) for p in ranking.verdict.results] == [
        *((1, True), (2, True), (4, False))
    ]
    assert re.match("It is tied with .*mbs2 .*, and has the lower memory peak", notes(ranking)[0])


def test_the_stored_winner_holds_until_the_spec_changes_who_may_win():
    job, study = job_with(), Study.in_memory()
    times = script({1: 1.3, 2: 1.2, 4: 1}, peaks={4: 97})
    ranking, _ = run_search(job, times, study)
    assert (study.ending.winner, ranking.best.layout.mbs) == (ranking.best.number, 2)
    longer = job.model_copy(update={"spec": job.spec.overridden(trials=99)})
    assert longer.spec.criteria == study.ending.criteria
    ranking, _ = run_search(job_with(headroom="1%"), times, study)
    assert (study.ending.winner, ranking.best.layout.mbs) == (ranking.best.number, 4)


def test_a_winner_without_headroom_gives_way():
    ranking, _ = run_search(job_with(), script({1: 1.3, 2: 1.2, 4: 1}, peaks={4: 97}))
    assert ranking.best.layout.mbs == 2
    assert "20.0% faster in the search, but has 3.0% of the device" in notes(ranking)[0]


def test_the_memory_to_spare_allows_for_the_trials_own_cuda_context():
    def result(trial):
        context_mib = {1: 500, 2: 9000}[trial.layout.mbs]
        measured = Measurement((1 / trial.layout.mbs,), 1024, None, 7e4, 7e4)
        return Result(Outcome.OK, replace(measured, context_mib=context_mib))

    job = gpu_job(job_with(mbs=(1, 2)).spec, 1, per_node=1, sampler="grid")
    assert run_search(job, result)[0].best.layout.mbs == 1


def test_if_none_has_headroom_the_fastest_wins_with_a_warning():
    ranking, _ = run_search(job_with(headroom="60%"), script({1: 1.3, 2: 1.2, 4: 1}))
    assert ranking.best.layout.mbs == 4
    assert "may run out of memory" in notes(ranking)[0]


def test_a_finalist_that_fails_at_the_full_batch_is_out_and_the_next_comes_in():
    finals = {1: Outcome.OOM_DEVICE, 2: 1.5}
    ranking, _ = run_search(job_with(), script({1: 1, 2: 1.5, 4: 2}, finals))
    assert (confirmed(ranking), ranking.best.layout.mbs) == ([1, 2, 2], 2)
    assert "failed when it was measured again" in notes(ranking)[0]


def test_the_baseline_is_measured_again_however_slow():
    ranking, _ = run_search(job_with(baseline={"mbs": 4}), script({1: 1, 2: 1.5, 4: 2}))
    assert confirmed(ranking) == [1, 4, 4, 1]
    assert ranking.verdict.speedup.value == pytest.approx(2)


def test_an_interrupted_final_goes_on_and_until_then_nothing_extrapolated_is_best():
    study, result = Study.in_memory(), script({1: 1, 2: 1.01, 4: 2})
    for cut_at in (3, 6):

        def interrupted(trial, cut_at=cut_at):
            if trial.number == cut_at:
                raise KeyboardInterrupt
            return result(trial)

        with pytest.raises(KeyboardInterrupt):
            run_search(job_with(), interrupted, study)
        so_far = Ranking(job_with(), tuple(study.trials()), study.ending)
        assert (so_far.verdict, so_far.best is None) == (None, cut_at == 3)
    ranking, _ = run_search(job_with(), result, study)
    assert (confirmed(ranking), ranking.best.layout.mbs) == ([1, 1, 2, 2, 2, 1], 1)
    assert sum("The study ran in parts" in note for note in notes(ranking)) == 1


def test_a_finished_final_runs_again_only_for_a_new_finalist():
    study, result = Study.in_memory(), script({1: 1, 2: 2, 4: 0.8})
    runs = [confirmed(run_search(job_with(mbs), result, study)[0]) for mbs in ([1], [1], [1, 4])]
    assert runs[0] == runs[1] == [1, 1]
    assert runs[2][:4] == [1, 1, 4, 4]
