"""When a trial ends, and what its steps measure."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.jobs import make_job, make_spec
from tests.support.logged import template_job, timed
from tuner.dispatch.trial.observer import Observer
from tuner.dispatch.trial.steady_state import steady_state
from tuner.dispatch.trial.stopwatch import Stopwatch
from tuner.knobs.layout import Layout
from tuner.logs.readings import SampledPeak, Step
from tuner.records import Outcome, StopHints, Trial
from tuner.space.shortening import extrapolated_s, short_counts
from tuner.trainers.context import warmup_steps
from tuner.trainers.specs import load_spec

BUILT_IN = make_job(make_spec(model={"seq": 100}))


def warmed_up(layout, to_beat=None):
    watch = Stopwatch(layout, BUILT_IN, hints=StopHints(to_beat))
    for is_applied in (False, False, True, True):
        watch.add(Step(0, 99, is_applied=is_applied))
    return watch


def steps_taken(times_s, to_beat=None):
    watch = warmed_up(Layout(gbs=10), to_beat)
    for number, step_s in enumerate(times_s, 1):
        watch.add(Step(number, step_s))
        if watch.has_enough:
            return number
    return None


def users_trial(line_of, phase="search", hints=None, launch_s=0, **spec):
    """`line_of(step)` gives a step's seconds, or its whole line. Steps count from 1."""
    lines = (x if isinstance(x := line_of(n), dict) else {"step_s": x} for n in range(1, 501))
    trial = Trial(0, Layout(gbs=32), None, phase)
    return timed(template_job(**spec), trial, hints or StopHints(), lines, launch_s)


@pytest.mark.parametrize(
    ("times_s", "to_beat", "taken"),
    [
        ([1, 1, 1, 1], None, 3),
        ([1, 1.07, 1, 1.01, 1, 1], None, 5),
        ([1, 1.3, 1.1, 1.4, 1.2, 1.3, 1], None, 6),
        ([70, 70], None, 1),
        ([3, 3, 3], 1000, 1),
        ([1.5, 1.5, 1.5], 1000, 2),
        ([1.5, 1, 1], 1000, None),  # one slow step does not end a contender
    ],
)
def test_when_a_trial_of_the_built_in_trainer_has_shown_enough(times_s, to_beat, taken):
    assert steps_taken(times_s, to_beat) == taken


@given(st.integers(1, 64), st.integers(1, 4096), st.floats(0.01, 1), st.floats(0, 5))
def test_two_short_steps_give_a_linear_step_exactly(pp, micro_batches, each_s, rest):
    if counts := short_counts(Layout(pp=pp, gbs=micro_batches)):
        assert all(count % pp == 0 for count in counts)
        assert 2 * pp <= counts[1] < micro_batches
        watch = warmed_up(Layout(gbs=micro_batches))
        for count in (*counts, counts[0]):
            watch.add(Step(0, each_s * (count + rest), None, True, micro_batches=count))
        assert watch.measurement.steps_s == pytest.approx([each_s * (micro_batches + rest)])
        assert watch.measurement.source == "extrapolated"


@given(st.floats(0.01, 10), st.floats(0.01, 10))
def test_no_noise_makes_a_whole_step_quicker_than_a_short_one(few_s, many_s):
    assert many_s < extrapolated_s((1, few_s), (4, many_s), 40) <= 10.001 * many_s


@pytest.mark.parametrize(("micro_batches", "pairs"), [(8, 6), (16, 12), (512, 18)])
def test_noisy_pairs_go_on_longer_where_they_are_cheap(micro_batches, pairs):
    watch = warmed_up(Layout(gbs=micro_batches))
    while not watch.has_enough:
        for count in (1, 4):
            watch.add(Step(0, 0.1 * count * (1 + watch.timed % 2), micro_batches=count))
    assert watch.timed == pairs


@pytest.mark.parametrize("steady_s", [0.05, 3])
@pytest.mark.parametrize(
    "factor_at",
    [
        lambda n: 6 if n <= 5 else 1,
        lambda n: 1.2 if n <= 10 else 1,
        lambda n: max(1, 5.5 - n / 2),
        lambda n: 1 + 2 * math.exp(-n / 4),
        lambda n: 8 if n in (1, 4, 6) else 1,
    ],
    ids=["five steps", "ten steps", "fading", "a long tail", "recompiling"],
)
def test_a_warm_up_is_neither_timed_nor_taken_for_a_hopeless_layout(factor_at, steady_s):
    leader = StopHints(to_beat=32 / (2 * steady_s))
    result, _ = users_trial(lambda n: steady_s * factor_at(n), hints=leader)
    assert result.measurement.sustained_s == pytest.approx(steady_s, rel=0.02)
    assert [step.step_s for step in result.steps if step.is_timed] == [*result.measurement.steps_s]


def test_long_steps_are_few_unless_this_trainer_may_warm_up_late():
    assert users_trial(lambda _: 37)[1] == 4
    assert users_trial(lambda _: 20, launch_s=120)[1] == 13, "they are cheap beside the launch"
    result, _ = users_trial(lambda n: 45 if n < 9 else 37, hints=StopHints(may_warm_up_late=True))
    assert (result.measurement.step_s, result.measurement.has_warmed_up_late) == (37, True)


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


@pytest.mark.parametrize("period", [2, 3, 7, 10, 20])
def test_a_stall_that_recurs_counts_at_its_rate_and_step_s_stays_the_median(period):
    measured = users_trial(lambda n: 0.09 if n % period else 0.4)[0].measurement
    assert measured.sustained_s == pytest.approx(0.09 + 0.31 / period)
    assert measured.step_s == 0.09 or period == 2


@pytest.mark.parametrize("slow", [{4}, {13}, {20, 21}, {29}])
def test_a_lone_hiccup_does_not_count(slow):
    assert users_trial(lambda n: 3 if n in slow else 0.1)[0].measurement.sustained_s == 0.1


def test_a_slowdown_that_lasts_is_no_hiccup():
    assert steady_state([1] * 20 + [2] * 10).mean_s == pytest.approx(4 / 3)


@given(st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=40))
def test_any_times_give_a_mean_among_them(times):
    state = steady_state(times)
    assert 0.999 * min(times) <= state.mean_s <= 1.001 * max(times)
    assert 0 <= state.start < len(times)


def test_noise_alone_does_not_bias_the_mean():
    rng = random.Random(0)
    means = [steady_state([rng.gauss(1, 0.05) for _ in range(20)]).mean_s for _ in range(300)]
    assert sum(means) / 300 == pytest.approx(1, abs=0.005)


def test_a_step_that_is_logged_twice_counts_once():
    result, _ = users_trial(lambda n: {"step": (n + 1) // 2, "step_s": 70 if n > 4 else 99 + n})
    assert [step.step_s for step in result.steps] == [100, 102, 70]


def test_a_finalist_runs_on_until_its_memory_settles():
    def with_memory(settles_at):
        line = lambda n: {"step_s": 1, "mem_alloc_mib": 900 + 9 * min(n, settles_at)}  # noqa: E731
        result, taken = users_trial(line, "confirm")
        return taken, result.measurement.is_memory_climbing

    assert with_memory(2) == (22, False)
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
        ({"loss": math.nan}, 1),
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
