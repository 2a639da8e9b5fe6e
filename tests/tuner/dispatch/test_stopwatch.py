import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.jobs import make_spec
from tuner.dispatch.stopwatch import Stopwatch
from tuner.logs.readings import Step
from tuner.space.layout import Layout
from tuner.space.shortening import extrapolated_s, short_counts

SPEC = make_spec(model={"seq": 100})


def warmed_up(layout, to_beat=None):
    watch = Stopwatch(layout, SPEC, to_beat)
    for is_applied in (False, True, False, True):
        watch.add(Step(0, 99, is_applied=is_applied))
    return watch


def steps_taken(times_s, to_beat=None):
    watch = warmed_up(Layout(gbs=10), to_beat)
    for number, step_s in enumerate(times_s, 1):
        watch.add(Step(number, step_s))
        if watch.has_enough():
            return number
    return None


@pytest.mark.parametrize(
    ("times_s", "to_beat", "taken"),
    [
        ([1, 1, 1, 1], None, 3),
        ([1, 1.07, 1, 1.01, 1, 1], None, 5),
        ([1, 2, 1, 2, 1, 2, 1], None, 6),
        ([70, 70], None, 1),
        ([3, 3, 3], 1000, 1),
        ([1.5, 1.5, 1.5], 1000, 2),
        ([1.5, 1, 1], 1000, None),  # one slow step does not end a contender
    ],
)
def test_when_a_trial_has_shown_enough(times_s, to_beat, taken):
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
    while not watch.has_enough():
        for count in (1, 4):
            watch.add(Step(0, 0.1 * count * (1 + watch.timed % 2), micro_batches=count))
    assert watch.timed == pairs
