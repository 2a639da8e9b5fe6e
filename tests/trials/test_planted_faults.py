"""The loss check alone, on the logs of real ranks, as for a trainer that the probe cannot see."""

import functools

import pytest

from tests.support.logged import study_of, template_job
from tests.support.program import trainer_lines
from tests.support.ranks import flags

pytestmark = pytest.mark.slow
GPT_TINY = {"layers": 4, "hidden": 128, "heads": 4, "vocab": 512, "seq": 64, "dropout": 0.1}


@pytest.fixture(scope="module")
def why_it_cannot_win(ranks):
    """Compares a layout on two ranks with dp2 mbs1, which has no fault."""

    @functools.cache
    def steps_of(fault, **layout):
        words = flags(**GPT_TINY, gbs=16, steps=22, device="cpu", **layout)
        ended = ranks.run_trainer(2, "tests.support.faulty_rank", [fault, *words])
        steps = [line for line in trainer_lines(ended.logs[0]) if line["event"] == "step"]
        return [{key: step[key] for key in ("step_s", "loss", "grad_norm")} for step in steps]

    def compare(fault, **layout):
        logs = {1: steps_of("none", dp=2, mbs=1), 2: steps_of(fault, **layout)}
        job = template_job(sizes=(1, 2), trial={"steps": 20, "max_steps": 20})
        losses = study_of(job, lambda trial: logs[trial.layout.mbs]).losses
        assert max(losses.compared.values()) == 22
        return " ".join(losses.faults.values())

    return compare


@pytest.mark.parametrize(
    "layout",
    [
        {"dp": 2, "mbs": 8, "zero": 2},
        {"pp": 2, "mbs": 4},
        {"mp": 2, "mbs": 16, "precision": "bf16"},
        {"dp": 2, "mbs": 4, "seed": 7},
    ],
    ids=str,
)
def test_other_layouts_precisions_and_seeds_raise_no_alarm(why_it_cannot_win, layout):
    assert why_it_cannot_win("none", **layout) == ""


@pytest.mark.parametrize(
    ("fault", "why"),
    [("gradient scaled twice", "its gradient norm is 0."), ("no update", "its loss")],
)
def test_a_planted_fault_is_caught(why_it_cannot_win, fault, why):
    assert why in why_it_cannot_win(fault, dp=2, mbs=4)


def test_a_dropped_layer_looks_like_another_initialisation(why_it_cannot_win):
    assert why_it_cannot_win("dropped layer", dp=2, mbs=4) == ""
