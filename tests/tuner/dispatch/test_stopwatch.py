"""When a trial ends, and what its steps measure."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.jobs import make_job, make_spec
from tests.support.logged import template_job, timed
from tuner.adapters.context import warmup_steps
from tuner.adapters.specs import load_spec
from tuner.dispatch.trial.observer import Observer
from tuner.dispatch.trial.stopwatch import Stopwatch
from tuner.knobs.layout import Layout
from tuner.logs.readings import SampledPeak, Step
from tuner.measure.rule import Terms
from tuner.records import Outcome, Trial
from tuner.space.shortening import extrapolated_s, short_counts

BUILT_IN = make_job(make_spec(model={"seq": 100}))


def warmed_up(layout):
    watch = Stopwatch(layout, BUILT_IN)
    for is_applied in (False, False, True, True):
        watch.add(Step(0, 99, is_applied=is_applied))
    return watch


def users_trial(line_of, terms=None, launch_s=0, **spec):
    """`line_of(step)` gives a step's seconds, or its whole line. Steps count from 1."""
    trial, lines = Trial(0, Layout(gbs=32), None), map(line_of, range(1, 501))
    result = timed(template_job(**spec), trial, terms or Terms(), lines, launch_s)
    return result, len(result.steps)


@given(st.integers(1, 64), st.integers(1, 4096), st.floats(0.01, 1), st.floats(0, 5))
def test_two_short_steps_give_a_linear_step_exactly(pp, micro_batches, each_s, rest):
    if counts := short_counts(Layout(pp=pp, gbs=micro_batches)):
        assert all(count % pp == 0 for count in counts)
        assert 2 * pp <= counts[1] < micro_batches
        watch = warmed_up(Layout(gbs=micro_batches))
        for count in (*counts, counts[0]):
            watch.add(Step(0, each_s * (count + rest), None, True, micro_batches=count))
        assert watch.measurement.steps_s == pytest.approx([each_s * (micro_batches + rest)])
        assert watch.measurement.sustained_s == pytest.approx(each_s * (micro_batches + rest))
        assert (watch.measurement.source, watch.measurement.is_whole) == ("extrapolated", False)


@given(st.floats(0.01, 10), st.floats(0.01, 10))
def test_no_noise_makes_a_whole_step_quicker_than_a_short_one(few_s, many_s):
    assert many_s < extrapolated_s((1, few_s), (4, many_s), 40) <= 10.001 * many_s


def test_the_further_short_steps_are_followed_the_larger_their_error():
    def error(micro_batches):
        watch = warmed_up(Layout(gbs=micro_batches))
        for count, step_s in [(1, 0.2), (4, 0.5), (1, 0.202), (4, 0.505), (1, 0.2), (4, 0.5)]:
            watch.add(Step(0, step_s, micro_batches=count))
        return watch.measurement.mean_error

    assert 0 < error(8) < error(512)


@pytest.mark.parametrize(
    ("step_s", "launch_s", "trial", "steps"),
    [
        (6, 14, {}, 5),
        (37, 20, {}, 4),
        (37, 20, {"timed_for": 600}, 5),
        (37, 20, {"warmup_steps": 4}, 6),
        (21, 200, {}, 13),
        (0.01, 100, {}, 102),
        (0.01, 100, {"max_steps": 7}, 9),
    ],
)
def test_slow_steps_are_few_and_cheap_ones_many(step_s, launch_s, trial, steps):
    assert users_trial(lambda _: step_s, launch_s=launch_s, trial=trial)[1] == steps


def test_a_launch_ends_with_a_measurement_before_the_budget_does():
    result, taken = users_trial(lambda _: 0.5, Terms(most_s=1), launch_s=100)
    assert (taken, result.measurement.steps_s) == (3, (0.5,))


def test_only_a_launch_with_no_step_runs_out_of_patience():
    watch = Stopwatch(Layout(gbs=32), template_job(), Terms(patience_s=0))
    assert watch.is_overdue
    watch.add(Step(1, 1.0))
    assert not watch.is_overdue


def test_the_timed_steps_are_those_after_the_warm_up():
    result, _ = users_trial(lambda n: 0.3 if n <= 7 else 0.05)
    assert [step.is_timed for step in result.steps[6:8]] == [False, True]
    assert [step.step_s for step in result.steps if step.is_timed] == [*result.measurement.steps_s]


def test_a_stated_limit_holds_and_a_warm_up_that_outlasts_it_is_marked():
    result, taken = users_trial(lambda n: 10 / n, trial={"max_steps": 6})
    assert (taken, result.measurement.is_steady) == (8, False)
    assert "still speeding up" in str(result.measurement)


@pytest.mark.parametrize(
    ("words", "steps"),
    [
        ("--lr-warmup-steps 500 --compile-cache x --torch_compile false", 2),
        ("--torch_compile", 5),
        ("--compile.enable", 5),
        ("--cuda-graph-impl none", 2),
        ("--cuda-graph-impl local", 4),
        ("--enable-cuda-graph --cuda-graph-warmup-steps=15", 16),
    ],
)
def test_flags_announce_a_warm_up(words, steps):
    assert warmup_steps(load_spec(None, ["t.py", "{mbs}", *words.split()], 1, 2), Layout()) == steps


def test_a_step_that_is_logged_twice_counts_once():
    result, _ = users_trial(lambda n: {"step": (n + 1) // 2, "step_s": 70 if n > 4 else 99 + n})
    assert [step.step_s for step in result.steps] == [100, 102, 70]


def test_a_leader_runs_on_until_its_memory_settles():
    def with_memory(settles_at):
        line = lambda n: {"step_s": 1, "mem_alloc_mib": 900 + 9 * min(n, settles_at)}  # noqa: E731
        result, taken = users_trial(line)
        return taken, result.measurement.is_memory_climbing

    assert with_memory(2) == (5, False)
    assert 40 < with_memory(40)[0] < 70
    assert (with_memory(40)[1], with_memory(999)) == (False, (102, True))


@pytest.mark.parametrize(("growth", "is_climbing"), [(1.002, False), (1.05, True)])
def test_a_process_on_the_host_may_creep_but_not_leak(growth, is_climbing):
    watch = Stopwatch(Layout(gbs=32), template_job())
    for number in range(30):
        watch.add_peak(SampledPeak(reserved_mib=500 * growth**number))
        watch.add(Step(number, 0.1))
    assert watch.measurement.is_memory_climbing == is_climbing


@pytest.mark.parametrize(
    ("figures", "taken"),
    [
        ({"loss": math.nan}, 0),
        ({"loss": math.nan, "skipped": True}, 3),
        ({"loss": 7, "grad_norm": math.inf}, 32),
        ({"skipped": True}, 32),
    ],
)
def test_a_run_that_does_not_train_is_a_numeric_failure(figures, taken):
    result, count = users_trial(lambda _: {"step_s": 1, **figures})
    assert (result.outcome, count) == (Outcome.NUMERIC, taken)


def test_the_loss_may_come_from_another_rank_than_the_times():
    watch = Stopwatch(Layout(gbs=32), template_job())
    observer = Observer(watch, lambda _: None)
    for rank, number in [(0, 1), (1, 1), (1, 2), (0, 2)]:
        observer.take(rank, Step(number, 1 + rank, 8.0 - number if rank else None))
    assert [(step.step_s, step.loss) for step in watch.records] == [(1, 7), (1, 6)]


def test_each_ranks_own_loss_and_tokens_are_combined():
    watch = Stopwatch(Layout(dp=2, gbs=32), template_job().model_copy(update={"gpus": 2}))
    observer = Observer(watch, lambda _: None)
    for number in range(1, 9):
        for rank in (0, 1):
            observer.take(rank, Step(number, 2.0, rank_loss=5 + 2 * rank, rank_tokens=100 + rank))
    assert {step.loss for step in watch.records} == {6}
    assert watch.measurement.real_tokens_per_s == 100.5
