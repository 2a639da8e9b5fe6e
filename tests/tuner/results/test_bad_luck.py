"""Neighbours, drift, rounding, chance failures and other days, through the real loop."""

from collections import Counter
from dataclasses import replace
from itertools import count, repeat

import pytest

from tests.support.logged import study_of, template_job, timed
from tuner.export.script import launch_script
from tuner.records import Outcome, Result, StopHints
from tuner.results.notes import notes, warnings
from tuner.results.ranking import Ranking
from tuner.store.study import Study

TRUE_S = {1: 1.101, 2: 1.001, 4: 2.001}  # the baseline is mbs 1
JOB = template_job(sizes=(1, 2), final={"rounds": 2})
RACE = template_job(sizes=(1, 2))
CRASH = Result(Outcome.UNKNOWN, cause="rank 0 on n1: ConnectionError: HTTP 503")


def steps(trial, factor=1):
    return repeat({"step_s": TRUE_S[trial.layout.mbs] * factor})


def slowed(factors):
    """By the number of the trial. The final begins at 2, and goes mbs 2, 1, 1, 2."""
    return study_of(JOB, lambda trial: steps(trial, factors.get(trial.number, 1)))


def step_s(interval):
    return 32 / interval.value


@pytest.mark.parametrize("factors", [{2: 15}, {5: 1.3}, {2: 2, 5: 2}, {2: 3, 3: 3, 4: 3}], ids=str)
def test_a_disturbed_run_is_repeated_and_does_not_count(factors):
    ranking = slowed(factors)
    winner = ranking.verdict.winner
    assert (ranking.best.layout.mbs, warnings(ranking)) == (2, [])
    assert step_s(winner.tokens_per_s) == pytest.approx(TRUE_S[2])
    assert winner.tokens_per_s.high < 1.05 * winner.tokens_per_s.low
    assert {run.number for each in ranking.verdict.results for run in each.set_aside} == {*factors}


def test_a_layout_that_was_slower_in_the_search_and_in_the_final_does_not_win():
    """Only mbs 1 is slowed by enough for its search time to stand in for its runs."""
    of_mbs_2 = dict.fromkeys((2, 5, 6, 9, 10), 1.07)
    ranking = slowed({0: 0.95, 3: 1.1, 4: 1.3, 7: 1.3, 8: 1.1, 11: 1.3} | of_mbs_2)
    assert ranking.best.layout.mbs == 2
    assert notes(ranking)[0].startswith("The final cannot tell")


@pytest.mark.parametrize(("lucky", "winner"), [(0.89, 2), (0.85, 1)])
def test_one_lucky_run_does_not_win_narrowly_against_runs_that_agree(lucky, winner):
    ranking = slowed({3: lucky})
    assert ranking.best.layout.mbs == winner
    assert notes(ranking)[0].startswith("The final cannot tell")


def test_an_undisturbed_final_is_not_lengthened():
    assert len(slowed({}).trials) == 6


def test_a_final_that_cannot_tell_says_so_first_and_in_the_script():
    factors = [9, 2, 15, 3, 1.5, 6, 4, 12, 2.5, 8]
    ranking = slowed(dict(enumerate(factors, 2)))
    assert len(ranking.trials) == 12
    assert notes(ranking)[0].startswith("The final cannot tell")
    script = launch_script(ranking, ranking.best)
    assert "# WARNING:  The final cannot tell" in script
    assert "in the fastest of runs that took up to" in script


@pytest.mark.parametrize("extra_rounds", [0, 1])
def test_a_spec_limits_the_rounds_that_a_disturbance_adds(extra_rounds):
    job = template_job((1, 2), final={"extra_rounds": extra_rounds})
    factors = [1, 1, 9, 2, 15, 3, 1.5, 6]
    ranking = study_of(job, lambda trial: steps(trial, factors[trial.number]))
    assert {len(each.runs) for each in ranking.final.finalists} == {2 + extra_rounds}
    assert ranking.verdict.is_disturbed


def test_a_steady_drift_favours_none_and_widens_the_interval():
    ranking = slowed({number: 1.025**number for number in range(20)})
    verdict = ranking.verdict
    assert verdict.speedup.value == pytest.approx(1.1, abs=0.005)
    for run in verdict.winner.runs:
        assert (
            verdict.winner.tokens_per_s.low
            < run.measurement.tokens_per_s
            < verdict.winner.tokens_per_s.high
        )


@pytest.mark.parametrize(("logged_s", "least", "most"), [(0.2, 1.5, 2), (0.2001, 1.005, 1.02)])
def test_an_interval_allows_for_the_logs_rounding_and_is_never_a_point(logged_s, least, most):
    ranking = study_of(
        template_job((1,), final={"rounds": 2}), lambda _: repeat({"step_s": logged_s})
    )
    interval = ranking.verdict.winner.tokens_per_s
    assert least < interval.high / interval.low < most


def test_a_neighbour_during_the_search_does_not_keep_the_best_out_of_the_final():
    def lines(trial):
        if trial.number != 1:
            return steps(trial)
        return ({"step_s": 1.6 + n * 7 % 11 / 10} for n in count())

    assert study_of(template_job(sizes=(1, 2, 4)), lines).best.layout.mbs == 2


@pytest.mark.parametrize("cut_at", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("factor", [0.5, 2])
def test_times_of_two_days_are_not_ranked_together(cut_at, factor):
    def first_day(trial):
        if trial.number == cut_at:
            raise KeyboardInterrupt
        return steps(trial)

    with pytest.raises(KeyboardInterrupt):
        study_of(JOB, first_day, study := Study.in_memory())
    verdict = study_of(JOB, lambda trial: steps(trial, factor), study).verdict
    assert verdict.speedup.value == pytest.approx(1.1, abs=0.001)
    assert step_s(verdict.winner.tokens_per_s) == pytest.approx(TRUE_S[2] * factor)


def test_a_final_that_moves_to_other_nodes_begins_again():
    def result(trial):
        host, factor = ("n0", 1) if trial.number < 3 else ("n1", 0.7)
        return replace(timed(JOB, trial, StopHints(), steps(trial, factor))[0], hosts=(host,))

    verdict = study_of(JOB, result).verdict
    assert verdict.speedup.value == pytest.approx(1.1, abs=0.001)
    assert sorted(run.number for each in verdict.results for run in each.runs) == [3, 4, 5, 6]


def test_allocations_too_short_for_a_whole_final_still_reach_a_verdict():
    study = Study.in_memory()
    for _ in range(4):
        left = iter(range(2))

        def lines(trial, left=left):
            if next(left, None) is None:
                raise KeyboardInterrupt
            return steps(trial)

        with pytest.raises(KeyboardInterrupt):
            study_of(JOB, lines, study)
    assert Ranking(JOB, tuple(study.trials())).verdict.winner.layout_result.layout.mbs == 2


@pytest.mark.parametrize("number", range(6))
@pytest.mark.parametrize("failure", [CRASH, Result(Outcome.HANG_TIMEOUT), Result(Outcome.INFRA)])
def test_one_chance_failure_decides_nothing(number, failure):
    ranking = study_of(JOB, lambda trial: failure if trial.number == number else steps(trial))
    assert (ranking.best.layout.mbs, len(ranking.trials)) == (2, 7)
    assert ranking.verdict.speedup.value == pytest.approx(1.1, abs=0.001)


@pytest.mark.parametrize("number", range(4))
@pytest.mark.parametrize("trouble", [CRASH, 1.3, 15], ids=["crash", "slowed", "much slowed"])
def test_one_unlucky_trial_does_not_decide_a_race(number, trouble):
    def lines(trial):
        if trial.number != number:
            return steps(trial)
        return trouble if trouble is CRASH else steps(trial, trouble)

    ranking = study_of(RACE, lines)
    if (number, trouble is CRASH) != (1, False):  # an evenly slowed search trial is a known limit
        assert ranking.verdict.speedup.value == pytest.approx(1.1, abs=0.001)
    assert warnings(ranking) == []


def test_a_cause_that_met_one_layout_twice_is_not_tried_again_on_others():
    job = template_job(sizes=(1, 2, 4, 8))
    ranking = study_of(job, lambda trial: CRASH if trial.layout.mbs > 1 else steps(trial))
    searched = Counter(trial.layout.mbs for trial in ranking.trials if trial.phase == "search")
    assert searched == {1: 1, 2: 2, 4: 1, 8: 1}


def test_a_finalist_that_fails_twice_in_a_row_is_out():
    def lines(trial):
        return CRASH if (trial.phase, trial.layout.mbs) == ("confirm", 2) else steps(trial)

    assert study_of(JOB, lines).best.layout.mbs == 1


def test_a_missing_baseline_is_said_first_and_in_the_script():
    ranking = study_of(JOB, lambda trial: CRASH if trial.layout.mbs == 1 else steps(trial))
    assert notes(ranking)[0].startswith("NO BASELINE was measured: it ended as unknown")
    assert "# WARNING:  NO BASELINE" in launch_script(ranking, ranking.best)


@pytest.mark.parametrize(("leaking", "winner"), [({2}, 1), ({1, 2}, 2)])
def test_memory_that_never_settles_cannot_win_unless_all_leak(leaking, winner):
    def lines(trial):
        growth = 1.01 if trial.layout.mbs in leaking else 1
        return (line | {"mem_alloc_mib": 900 * growth**n} for n, line in enumerate(steps(trial)))

    ranking = study_of(JOB, lines)
    assert ranking.best.layout.mbs == winner
    assert "still climbing" in notes(ranking)[0]
