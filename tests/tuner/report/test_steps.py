"""Each step is drawn once, as what it counted as."""

import re
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from tests.support.jobs import ran
from tuner.knobs.layout import Layout
from tuner.records import StepRecord, Trial
from tuner.report.steps import Steps

RECORDS = (
    StepRecord(0.5, is_applied=False),
    StepRecord(100),
    StepRecord(2, is_timed=True),
    StepRecord(1, is_timed=True),
)


def steps_of(records, source="measured"):
    return Steps.of(Trial(0, Layout(), replace(ran(3, source=source), steps=tuple(records))))


def test_a_long_first_step_is_cut_off_so_that_the_timed_ones_show():
    steps = steps_of(RECORDS)
    assert str(steps) == "1 warm-up, 2 timed, 1 skipped"
    assert steps.sparkline == {
        "skipped": "M1 100v-10",
        "warm-up": "M2 100v-100",
        "timed": "M3 100v-40M4 100v-20",
    }


def test_short_steps_are_not_shown_as_whole_ones():
    assert steps_of(RECORDS, "extrapolated").kinds == ("skipped", "warm-up", "short", "short")


def test_a_trial_with_no_records_shows_no_steps():
    assert steps_of(()) == steps_of((), "extrapolated") == Steps((), ())


records = st.builds(StepRecord, st.floats(0, 1e6), is_applied=st.booleans(), is_timed=st.booleans())


@given(st.lists(records, min_size=1, max_size=30))
def test_each_step_is_in_one_trace_and_inside_the_sparkline(records):
    steps = steps_of(records)
    for place, record in enumerate(records):
        drawn = [times[place] for times in steps.series if times and times[place] is not None]
        assert drawn == [record.step_s]
    bars = re.findall(r"M(\d+) 100v-(\d+)", "".join(steps.sparkline.values()))
    assert sorted(int(place) for place, _ in bars) == list(range(1, len(records) + 1))
    assert all(int(height) <= 100 for _, height in bars)
