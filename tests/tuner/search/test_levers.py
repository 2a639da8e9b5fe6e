"""The real search over a script's levers, with results and profiles from a function."""

from dataclasses import replace

import pytest

from tests.support.commands import write
from tests.support.jobs import ran
from tests.support.searches import run_search
from tests.support.watching import LOADER, parser_of, watched
from tuner.knobs.layout import Layout
from tuner.knobs.levers import LOADER_WORKERS, PADDING_FREE, SORT_BY_LENGTH
from tuner.records import Bottleneck, StepProfile
from tuner.results.notes import notes

pytestmark = pytest.mark.usefixtures("own_folder")


def searched(spec, data_s, spare_workers=64, pass_s=0):
    """A study in which one worker loads a step in `data_s`, and a micro-batch adds `pass_s`."""
    write({"s.yaml": spec})
    parser = parser_of(batch_size=4, accum=2, workers=0)
    job = watched(parser, passes=2, loader=LOADER, source="s.yaml").job

    def script(trial):
        workers = trial.layout[LOADER_WORKERS]
        step_s = max(1, data_s / workers) if workers else 1 + data_s
        found = (Bottleneck("data_loading", 1 - 1 / step_s, "data"),) * (step_s > 1)
        step_s += pass_s * trial.layout.micro_batches
        profile = StepProfile(step_s, (), found, spare_workers - workers)
        return replace(ran(step_s), profile=profile)

    return run_search(job, script)[0]


def tried(spec, **job):
    trials = searched(spec, **job).trials
    return [(t.layout.mbs, t.layout[LOADER_WORKERS]) for t in trials if t.phase == "search"]


def test_a_starved_job_gets_enough_workers_in_its_next_trial():
    assert tried("{}", data_s=6)[:2] == [(4, 0), (4, 8)]


def test_the_nodes_memory_limits_the_workers():
    assert max(workers for _, workers in tried("{}", data_s=6, spare_workers=5)) == 4


@pytest.mark.parametrize("spec", ["{}", "budget: {min_gain: 0}"])
def test_a_healthy_job_spends_no_trial_on_a_lever(spec):
    assert {workers for _, workers in tried(spec, data_s=0)} == {0}


def test_a_lever_is_pulled_only_inside_the_specs_knobs():
    assert tried("knobs: {mbs: 8}", data_s=6)[:3] == [(4, 0), (8, 0), (8, 8)]


def test_the_result_names_both_the_cured_cause_and_the_larger_micro_batch():
    why = "yours spent 86% of a step on data; it takes a step in 1 larger micro-batch, where yours"
    assert f"Why it is faster: {why} took 2." in notes(searched("{}", data_s=6, pass_s=0.5))


def test_samples_that_lie_end_to_end_are_not_sorted():
    padded = Layout(gbs=8, mbs=2, own=(("sort_by_length", True),))
    assert SORT_BY_LENGTH.has_effect(padded)
    assert not SORT_BY_LENGTH.has_effect(padded.with_value(PADDING_FREE, True))
