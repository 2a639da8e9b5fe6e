"""Neighbours, drift, rounding, chance failures and other days, through the real loop."""

import random
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import count, repeat

import pytest

from tests.support.logged import study_of, template_job, timed
from tuner.export.script import launch_script
from tuner.measure.rule import Terms
from tuner.records import Outcome, Result
from tuner.results.notes import notes, warnings
from tuner.results.ranking import Ranking
from tuner.store.study import Study

TRUE_S = {1: 0.1101, 2: 0.1001, 4: 0.2001}  # the baseline is mbs 1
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


@pytest.mark.parametrize(
    "factors", [{2: 15}, {5: 1.3}, {2: 2, 5: 2}, {0: 2}, {2: 3, 3: 3, 4: 3}], ids=str
)
def test_a_disturbed_run_does_not_count(factors):
    ranking = slowed(factors)
    winner = ranking.verdict.winner
    assert (ranking.best.layout.mbs, warnings(ranking)) == (2, [])
    assert step_s(winner.tokens_per_s) == pytest.approx(TRUE_S[2])
    assert winner.tokens_per_s.high < 1.1 * winner.tokens_per_s.low
    assert {run.number for each in ranking.verdict.results for run in each.set_aside} == {*factors}


def test_an_undisturbed_final_is_not_lengthened():
    assert len(slowed({}).trials) == 6


def scattered(job):
    factors = [1, 1.1, 1.2, 1.3, 0.9, 0.82, 1.1, 1.1, 1.05, 0.95, 1.3, 0.8]
    return study_of(job, lambda trial: steps(trial, factors[trial.number]))


def test_a_study_that_cannot_tell_says_so_first_and_in_the_script():
    ranking = scattered(JOB)
    assert notes(ranking)[0].startswith("The study cannot tell")
    assert "# WARNING:  The study cannot tell" in launch_script(ranking, ranking.best)


@pytest.mark.parametrize("extra_rounds", [0, 1])
def test_a_spec_limits_the_rounds_that_noise_adds(extra_rounds):
    ranking = scattered(template_job((1, 2), final={"rounds": 2, "extra_rounds": extra_rounds}))
    assert max(len(each.repeats) for each in ranking.ranked) == 2 + extra_rounds


@pytest.mark.parametrize(("logged_s", "least", "most"), [(0.2, 1.5, 2), (0.2001, 1.005, 1.1)])
def test_an_interval_allows_for_the_logs_rounding_and_is_never_a_point(logged_s, least, most):
    ranking = study_of(
        template_job((1,), final={"rounds": 2}), lambda _: repeat({"step_s": logged_s})
    )
    interval = ranking.verdict.winner.tokens_per_s
    assert least < interval.high / interval.low < most


def test_a_neighbour_that_makes_steps_uneven_does_not_rule_out_the_best():
    def lines(trial):
        rng = random.Random(0)
        return (0.1001 + (trial.number == 1) * 0.2 * (rng.random() < 0.15) for _ in count())

    def script(trial):
        return lines(trial) if trial.layout.mbs == 2 else steps(trial)

    assert study_of(template_job(sizes=(1, 2, 4)), script).best.layout.mbs == 2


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
    assert verdict.speedup.value == pytest.approx(1.1, abs=0.02)
    assert step_s(verdict.winner.tokens_per_s) == pytest.approx(TRUE_S[2] * factor, rel=0.03)


def test_times_of_other_nodes_are_not_ranked_together():
    def result(trial):
        host, factor = ("n0", 1) if trial.number < 3 else ("n1", 0.7)
        return replace(timed(JOB, trial, Terms(), steps(trial, factor)), hosts=(host,))

    verdict = study_of(JOB, result).verdict
    assert verdict.speedup.value == pytest.approx(1.1, abs=0.02)


def test_allocations_too_short_for_a_whole_final_still_reach_a_verdict():
    study = Study.in_memory()
    for _ in range(3):
        left = iter(range(2))

        def lines(trial, left=left):
            if next(left, None) is None:
                raise KeyboardInterrupt
            return steps(trial)

        with suppress(KeyboardInterrupt):
            study_of(JOB, lines, study)
    assert Ranking(JOB, tuple(study.trials()), study.ending).verdict.winner.trial.layout.mbs == 2


@pytest.mark.parametrize("factor", [0.7, 1.4])
def test_a_study_that_is_resumed_measures_its_baseline_on_the_new_day(factor):
    def first_day(trial):
        if trial.number:
            raise KeyboardInterrupt
        return steps(trial)

    with pytest.raises(KeyboardInterrupt):
        study_of(RACE, first_day, study := Study.in_memory())
    verdict = study_of(RACE, lambda trial: steps(trial, factor), study).verdict
    assert verdict.speedup.value == pytest.approx(1.1, abs=0.01)


@pytest.mark.parametrize("number", range(6))
@pytest.mark.parametrize("failure", [CRASH, Result(Outcome.HANG_TIMEOUT), Result(Outcome.INFRA)])
def test_one_chance_failure_decides_nothing(number, failure):
    ranking = study_of(JOB, lambda trial: failure if trial.number == number else steps(trial))
    assert (ranking.best.layout.mbs, len(ranking.trials)) == (2, 7)
    assert ranking.verdict.speedup.value == pytest.approx(1.1, abs=0.001)


def test_a_cause_that_met_one_layout_twice_is_not_tried_again_on_others():
    job = template_job(sizes=(1, 2, 4, 8))
    ranking = study_of(job, lambda trial: CRASH if trial.layout.mbs > 1 else steps(trial))
    searched = Counter(trial.layout.mbs for trial in ranking.trials if trial.phase == "search")
    assert searched == {1: 1, 2: 2}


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
