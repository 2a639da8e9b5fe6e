"""The models against published formulas, and the directions in which knobs must move them."""

from dataclasses import replace
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.jobs import make_spec
from trials.parallel.schedule import Schedule
from trials.parallel.stage import chunk_layers
from tuner.adapters.registry import problem_of
from tuner.cost.calibration import fitted
from tuner.cost.cases import Case, setting_of_spec
from tuner.cost.engines import engine_of
from tuner.cost.forecast import Forecast
from tuner.cost.memory.activations import chunks_in_flight
from tuner.cost.stages import Stages, layers_by_stage
from tuner.knobs.layout import Layout
from tuner.space.enumeration import enumerate_layouts
from tuner.spec.profile import profiles

SPEC = make_spec("gpt13b")
OURS = setting_of_spec(SPEC, profiles()["a100-80g"], 8)
MEGATRON = replace(OURS, trainer="megatron-lm", has_flash=False)
SPACE = enumerate_layouts(problem_of(SPEC, 32, 8))
MIB = 2**20


def forecast(setting, *layouts):
    return Forecast.of([Case(setting, layout) for layout in layouts], fitted())


def model_with(**changes):
    return SPEC.model.model_copy(update=changes).architecture


def test_a_model_of_unlike_layers_costs_the_sum_of_its_layers():
    dense, moe = (model_with(arch="llama", experts=experts) for experts in (1, 8))
    mixed = replace(moe, runs=((10, dense.runs[0][1]), (30, moe.runs[0][1])))

    def figures(model):
        found = forecast(replace(MEGATRON, model=model), Layout(mp=8, gbs=8))
        return np.array([model.parameters, model.flops, *found.tensors.state, *found.timing.matmul])

    assert figures(mixed) == pytest.approx((figures(dense) + 3 * figures(moe)) / 4)


def test_the_engine_decides_what_overlaps_and_the_trainer_what_the_loss_holds():
    trainer = replace(OURS, trainer="hf-trainer")
    fsdp, deepspeed = (
        forecast(replace(trainer, engine=engine), Layout(dp=8, gbs=8, zero=2))
        for engine in (None, "deepspeed")
    )
    assert fsdp.timing.dp < deepspeed.timing.dp
    assert fsdp.work.seconds["loss"] == deepspeed.work.seconds["loss"]


def test_weights_are_the_models_parameters():
    weights_mib = forecast(OURS, Layout()).tensors.weights[0]
    assert weights_mib * MIB == pytest.approx(2 * SPEC.model.parameters, rel=0.001)


def test_llama_3_8b_has_its_published_size():
    model = make_spec("llama3-8b").model.architecture
    assert model.parameters == 8_030_261_248
    weights_mib = forecast(replace(MEGATRON, model=model), Layout()).tensors.weights[0]
    assert weights_mib * MIB / 2 == pytest.approx(8_030_261_248, rel=1e-5)


@pytest.mark.parametrize(("zero", "bytes_each"), [(0, 18), (1, 7.5), (2, 4), (3, 2.25)])
def test_state_follows_the_zero_paper(zero, bytes_each):
    state_mib = forecast(MEGATRON, Layout(dp=8, gbs=8, zero=zero)).tensors.state[0]
    assert state_mib * MIB == pytest.approx(bytes_each * SPEC.model.parameters, rel=0.001)


@pytest.mark.parametrize(
    ("knobs", "bytes_each"),
    [
        ({}, 10 + 24 / 8 + 5 * 16 / 8),
        ({"sequence_parallel": True}, (34 + 5 * 16) / 8),
        ({"sequence_parallel": True, "recompute": "selective"}, 34 / 8),
        ({"recompute": "full"}, 2),
    ],
)
def test_a_layers_activations_follow_korthikanti(knobs, bytes_each):
    def activations_mib(layers):
        setting = replace(MEGATRON, model=model_with(layers=layers))
        return forecast(setting, Layout(mp=8, mbs=4, gbs=8, **knobs)).tensors.activations[0]

    layer_bytes = (activations_mib(41) - activations_mib(40)) * MIB
    assert layer_bytes == pytest.approx(bytes_each * 2048 * 4 * 5120)


def test_the_bubble_is_narayanans():
    setting = replace(OURS, model=model_with(vocab=64))
    parts = forecast(setting, *(Layout(pp=4, gbs=16, interleave=v) for v in (1, 2))).timing
    busy_s = parts.total - parts.bubble - parts.optimizer
    assert parts.bubble / busy_s == pytest.approx([3 / 16, 3 / 32], rel=0.01)


@given(st.integers(1, 100), st.integers(1, 32))
def test_stages_are_cut_as_the_built_in_trainer_cuts_them(layers, pp):
    if pp <= layers:
        assert layers_by_stage(layers, pp) == list(map(len, chunk_layers(layers, pp, 1)))


@pytest.mark.parametrize("name", profiles())
def test_every_profile_gives_sound_figures_for_every_layout(name):
    found = forecast(setting_of_spec(SPEC, profiles()[name], 8), *SPACE[::7])
    for _, part in (*found.timing.items(), *found.tensors.items()):
        assert np.isfinite(part).all()
        assert (part > -1e-9).all()


@given(st.sampled_from(SPACE))
def test_recomputation_costs_time_and_a_slower_network_gains_none(layout):
    plain = replace(layout, recompute="none", partition_activations=False)
    both = forecast(OURS, plain, replace(plain, recompute="full"))
    assert both.step_s[0] < both.step_s[1]
    slow = replace(OURS, profile=OURS.profile.model_copy(update={"network_gb_s": 1}))
    assert forecast(slow, plain).step_s[0] > both.step_s[0]


def test_cases_of_several_settings_keep_their_order():
    settings = [OURS, MEGATRON, OURS, MEGATRON]
    mixed = Forecast.of(list(map(Case, settings, SPACE)), fitted())
    alone = [forecast(*case).step_s[0] for case in zip(settings, SPACE, strict=False)]
    assert mixed.step_s == pytest.approx(alone)


@given(st.integers(2, 8), st.integers(1, 5), st.integers(1, 4), st.integers(0, 40))
def test_the_layers_in_flight_are_those_of_the_real_schedule(pp, interleave, rounds, more):
    shape = model_with(layers=pp * interleave + more)
    x = forecast(OURS, Layout(pp=pp, interleave=interleave, gbs=pp * rounds)).knobs
    stages, chunks = (
        Stages.of(shape, engine_of(OURS), x),
        chunk_layers(shape.layers, pp, interleave),
    )
    count, layers = chunks_in_flight(x, stages)
    for stage, predicted in zip(stages.index[:, 0], (count * layers)[:, 0], strict=True):
        order = Schedule(pp, interleave, pp * rounds).order(int(stage))
        held = accumulate(len(chunks[w.chunk]) * (-1 if w.backward else 1) for w in order)
        assert predicted == pytest.approx(max(held))
