from dataclasses import replace
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.jobs import make_spec, trainers_knobs, trainers_shape
from trials import config as trainer
from tuner.adapters.registry import problem_of
from tuner.errors import InputError
from tuner.knobs.layout import Layout
from tuner.space.coding import Coding
from tuner.space.dominance import Dominance
from tuner.space.enumeration import enumerate_layouts, is_in_space


def space(preset="gpt-tiny", gpus=4, per_node=None, **changes):
    return enumerate_layouts(problem_of(make_spec(preset, **changes), gpus, per_node or gpus))


def trainer_accepts(layout, shape, gpus):
    try:
        trainer.check_layout(shape, trainer.Layout(**trainers_knobs(layout)), gpus)
    except trainer.ConfigError:
        return False
    return True


@settings(max_examples=25)
@given(st.integers(1, 8), st.integers(1, 6), st.sampled_from([1, 2, 3, 4]), st.integers(1, 2))
def test_the_space_is_exactly_what_the_trainer_accepts_each_once(gpus, layers, heads, rounds):
    gbs = gpus * rounds
    spec = make_spec(
        gbs=gbs, model={"layers": layers, "heads": heads, "hidden": 12}, knobs={"mbs": "free"}
    )
    problem, switch = problem_of(spec, gpus, gpus), (False, True)
    shape = trainers_shape(spec)
    grids = [
        sizes for sizes in product(range(1, 9), repeat=3) if gpus == sizes[0] * sizes[1] * sizes[2]
    ]
    batches = [mbs for mbs in range(1, gbs + 1) if gbs % mbs == 0]
    shapes = (
        Layout(mp=mp, pp=pp, dp=dp, gbs=gbs, mbs=mbs, interleave=v)
        for mp, pp, dp in grids
        for mbs in batches
        for v in range(1, 7)
    )
    everything = (
        replace(x, scatter_gather=sg, zero=zero, recompute=mode, partition_activations=split)
        for x in shapes
        if trainer_accepts(x, shape, gpus)
        for sg, zero, mode, split in product(
            switch, range(4), ("none", "selective", "full"), switch
        )
    )
    expected = {x.effective() for x in everything if trainer_accepts(x, shape, gpus)}
    layouts = enumerate_layouts(problem)
    assert len(layouts) == len(expected)
    assert set(layouts) == expected
    coding = Coding(layouts)
    assert all(is_in_space(x, problem) and coding.decode(coding.encode(x)) == x for x in layouts)


def test_a_moot_knob_makes_no_second_candidate_and_a_pin_is_kept():
    pins = {"mp": 1, "pp": 4, "mbs": 1, "recompute": "none"}
    assert space(knobs=pins) == [Layout(pp=4, gbs=16)]
    assert space(knobs=pins | {"zero": 1}) == [Layout(pp=4, gbs=16, zero=1)]


def test_stages_may_be_uneven():
    assert {x.pp for x in space("gpt13b", 32, 8)} == {1, 2, 4, 8, 16, 32}


def test_mp_stays_inside_a_node_unless_allowed():
    assert {x.mp for x in space("gpt13b", 32, 4)} == {1, 2, 4}
    assert {x.mp for x in space("gpt13b", 32, 4, mp_across_nodes=True)} == {1, 2, 4, 8}
    assert {x.mp for x in space("gpt13b", 12, 6, gbs=96)} == {1, 2}


def test_the_batch_is_only_ever_one_that_the_spec_lists():
    assert {x.gbs for x in space("gpt13b", 32, 8)} == {1024}
    assert {x.gbs for x in space("gpt13b", 32, 8, gbs=[80, 88, 96])} == {80, 88, 96}


EMPTIED_BY = {
    "no-cp": {"preset": "vit-tiny", "knobs": {"cp": 2}},
    "cp-divides-gpus": {"knobs": {"cp": 3}},
    "cp-divides-heads": {"gpus": 8, "knobs": {"cp": 8}},
    "ep-divides-experts": {"knobs": {"ep": 2}},
    "ep-divides-replicas": {"preset": "moe-tiny", "knobs": {"ep": 4, "pp": 2}},
    "zero3-needs-ep1": {"preset": "moe-tiny", "knobs": {"ep": 2, "zero": 3, "pp": 1}},
    "sequence-splits": {"preset": "vit-tiny", "knobs": {"mp": 2, "sequence_parallel": True}},
    "one-way-to-split-transfers": {
        "knobs": {"mp": 2, "pp": 2, "sequence_parallel": True, "scatter_gather": True}
    },
    "one-way-to-split-activations": {
        "knobs": {"mp": 2, "recompute": "full"}
        | {"sequence_parallel": True, "partition_activations": True}
    },
    "mp-divides-kv-heads": {"model": {"kv_heads": 1}, "knobs": {"mp": 2}},
    "mp-divides-gpus": {"gpus": 2, "knobs": {"mp": 4}},
    "mp-divides-heads": {"gpus": 8, "knobs": {"mp": 8}},
    "mp-divides-ffn": {"model": {"ffn": 6}, "knobs": {"mp": 4}},
    "mp-inside-node": {"per_node": 2, "knobs": {"mp": 4}},
    "pp-divides-gpus": {"knobs": {"pp": 3}},
    "stage-has-a-layer": {"gpus": 8, "knobs": {"pp": 8}},
    "uses-every-gpu": {"knobs": {"dp": 3}},
    "batch-divides": {"knobs": {"mbs": 5}},
    "interleave-needs-pipeline": {"knobs": {"pp": 1, "interleave": 2}},
    "chunk-has-a-layer": {"knobs": {"pp": 4, "interleave": 2}},
    "interleave-needs-full-rounds": {"gbs": 3, "knobs": {"pp": 2, "interleave": 2}},
    "zero3-needs-pp1": {"knobs": {"pp": 2, "zero": 3}},
    "checkpoint-inside-chunk": {"knobs": {"recompute": "full", "recompute_layers": 5}},
}


@pytest.mark.parametrize("rule", problem_of(make_spec(), 4, 4).rules, ids=lambda rule: rule.name)
def test_an_empty_space_names_the_rule_and_the_fix(rule):
    with pytest.raises(InputError) as error:
        space(**EMPTIED_BY[rule.name])
    assert f"  {rule.name}: " in str(error.value)
    assert rule.fix in str(error.value)


@given(st.data())
def test_needing_more_memory_is_never_mutual(data):
    layouts = space(knobs={"dp": 1, "mp": 2, "interleave": 1, "recompute_layers": "free"})
    a = data.draw(st.sampled_from(layouts))
    assert [
        b
        for b in layouts
        if Dominance(4).needs_at_least(a, b) and Dominance(4).needs_at_least(b, a)
    ] == [a]


FAILED = Layout(mp=2, pp=2, dp=2, gbs=64, mbs=2, zero=1, recompute="full")


@pytest.mark.parametrize(
    ("change", "is_ruled_out"),
    [
        ({"mbs": 4}, True),
        ({"recompute": "none", "zero": 0}, True),
        ({"mbs": 1, "recompute": "none"}, False),
        ({"mbs": 32}, False),  # one micro-batch: activations and gradients no longer overlap
        ({"zero": 2}, False),
        ({"partition_activations": True}, False),
        ({"mp": 1, "dp": 4}, False),
    ],
)
def test_what_running_out_of_memory_rules_out(change, is_ruled_out):
    assert Dominance(8).needs_at_least(replace(FAILED, **change), FAILED) == is_ruled_out
