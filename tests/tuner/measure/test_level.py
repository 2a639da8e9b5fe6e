"""What one launch's steps measure."""

import math
import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner.measure.level import level_of


def level(step_s, count=60):
    return level_of([step_s(n) for n in range(1, count + 1)])


@pytest.mark.parametrize(
    "step_s",
    [
        lambda n: 6 if n <= 5 else 1,
        lambda n: 1.2 if n <= 25 else 1,
        lambda n: max(1, 5.5 - n / 2),
        lambda n: 1 + 2 * math.exp(-n / 4),
        lambda n: 8 if n in (1, 4, 6) else 1,
        lambda n: 0.65 if n <= 23 else 1,
    ],
    ids=["flat", "long", "fading", "a long tail", "recompiling", "a loader's queue"],
)
def test_a_warm_up_does_not_count(step_s):
    found = level(step_s)
    assert (found.mean_s, found.is_falling) == (pytest.approx(1, rel=0.002), False)


def test_long_batches_are_neither_warm_up_nor_stalls():
    tokens = [27, 38, 27, 28, 24, 28, 17, 70, 35, 22, 17, 16, 18]
    times_s = [count / 100 for count in tokens]
    assert level_of(times_s).mean_s < 0.2
    found = level_of(times_s, tokens)
    assert (found.start, found.is_falling) == (0, False)
    assert found.mean_s == pytest.approx(statistics.fmean(times_s))
    assert level_of([3, 2, *times_s], [27, 27, *tokens]).start == 2


@pytest.mark.parametrize("count", [60, 61, 65])
@pytest.mark.parametrize("period", [2, 3, 7, 10])
def test_a_regular_stall_counts_at_its_rate_and_is_no_noise(period, count):
    found = level(lambda n: 0.09 if n % period else 0.4, count)
    assert (found.mean_s, found.error) == pytest.approx((0.09 + 0.31 / period, 0), abs=1e-6)


def test_stalls_at_odd_times_count_and_widen_the_error():
    rng = random.Random(0)
    found = [level(lambda _: 1 + 3 * (rng.random() < 0.2), 100) for _ in range(100)]
    assert statistics.fmean(each.mean_s for each in found) == pytest.approx(1.6, rel=0.05)
    assert min(each.error for each in found) > 0.1


@pytest.mark.parametrize("slow", [{4}, {50}, {55, 56}, {60}])
def test_a_lone_stall_does_not_count(slow):
    assert level(lambda n: 3 if n in slow else 0.1).mean_s == 0.1


def test_steps_that_still_speed_up_say_so():
    assert level(lambda n: 10 / n, 8).is_falling


def test_noise_neither_biases_the_mean_nor_escapes_the_error():
    rng = random.Random(0)
    found = [level(lambda _: rng.gauss(1, 0.05), 20) for _ in range(300)]
    assert statistics.fmean(each.mean_s for each in found) == pytest.approx(1, abs=0.003)
    assert sum(abs(each.mean_s - 1) < 2 * each.error for each in found) > 270


@given(st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=40))
def test_any_times_give_a_mean_among_them(times):
    found = level_of(times)
    assert 0.999 * min(times) <= found.mean_s <= 1.001 * max(times)
    assert 0 <= found.start < len(times)
    assert 0 <= found.error < math.inf
