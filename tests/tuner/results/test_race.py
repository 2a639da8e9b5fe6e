"""Finals with no stated rounds, through the real loop. A layout is known by its mbs."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from tests.support.jobs import ran
from tests.support.searches import run_search
from tests.support.logged import template_job
from tuner.results.notes import warnings
from tuner.results.payback import Payback
from tuner.store.ledger import Ledger


def raced(search_s, final_s=None, **changes):
    """mbs 1 is the baseline. `final_s` has a list of times for those that differ in the final."""
    runs = Counter()

    def result(trial):
        mbs = trial.layout.mbs
        if trial.phase == "search":
            return replace(ran(search_s[mbs], 32), wall_s=360)
        times_s = (final_s or {}).get(mbs, [search_s[mbs]])
        runs[mbs] += 1
        return ran(times_s[min(runs[mbs], len(times_s)) - 1], 32)

    return run_search(template_job(tuple(search_s), **changes), result)[0], runs


def test_a_clear_winner_and_a_far_slower_baseline_run_once():
    ranking, runs = raced({1: 2, 2: 1, 4: 1.3})
    assert (runs, warnings(ranking)) == ({1: 1, 2: 1}, [])
    assert ranking.verdict.speedup.low < 2 < ranking.verdict.speedup.high


def test_a_stated_number_of_rounds_is_run_whatever_the_gaps():
    assert raced({1: 2, 2: 1, 4: 1.3}, final={"rounds": 3})[1] == {1: 3, 2: 3}


def test_only_those_that_may_win_run_again():
    ranking, runs = raced({1: 2, 2: 1, 4: 1.0001, 8: 1.025})
    assert (runs, ranking.best.layout.mbs in (2, 4)) == ({1: 1, 2: 2, 4: 2, 8: 1}, True)


def test_a_rival_that_a_confirmed_leader_has_beaten_does_not_run():
    assert raced({1: 2, 2: 1, 4: 1.06})[1] == {1: 1, 2: 1}


def test_a_lucky_leader_lets_that_rival_in():
    ranking, runs = raced({1: 2, 2: 1, 4: 1.06}, {2: [1.07]})
    assert (ranking.best.layout.mbs, runs[4]) == (4, 2)


def test_a_run_that_its_search_trial_does_not_confirm_is_repeated():
    ranking, runs = raced({1: 2, 2: 1}, {2: [1.4, 1]})
    assert runs[2] > 1
    assert ranking.verdict.speedup.value == pytest.approx(2)


@pytest.mark.parametrize("seed", range(20))
def test_a_race_ends_with_a_verdict_within_its_most_rounds(seed):
    rng = random.Random(seed)
    search_s = {mbs: rng.uniform(1, 1.15) for mbs in (1, 2, 4, 8)}
    noise = rng.choice([0.003, 0.03, 0.3])
    final_s = {k: [s * rng.lognormvariate(0, noise) for _ in range(9)] for k, s in search_s.items()}
    ranking, runs = raced(search_s, final_s)
    assert (ranking.best.phase, ranking.final.due) == ("confirm", None)
    assert runs[1] >= 1
    assert max(runs.values()) <= 5


@pytest.mark.parametrize(("samples", "net"), [(None, None), (32 * 3600 * 10, 9), (32 * 360, -0.9)])
def test_a_study_is_paid_back_once_the_winner_has_saved_its_cost(samples, net):
    ranking, _ = raced({1: 2, 2: 1}, budget={"samples": samples})
    payback = Payback.of(ranking, Ledger(gpu_hours=1))
    assert (payback.hours, payback.net_gpu_hours) == pytest.approx((1, net))
    assert ("longer than the run" in str(payback)) == (net == -0.9)


def test_a_study_that_the_baseline_wins_is_never_paid_back():
    assert Payback.of(raced({1: 1, 2: 2})[0], Ledger(gpu_hours=1)) is None
