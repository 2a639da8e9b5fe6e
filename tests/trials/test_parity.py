"""Every layout trains the model that a single process trains, with calls that NCCL would end."""

import shutil

import pytest
import torch

from tests.support.nccl_rules import Batch, Collective, play

TOGETHER = {"dp": 2, "mp": 2, "pp": 2, "interleave": 2, "scatter_gather": True, "zero": 1}
TOGETHER |= {"recompute": "full"}
FULL = {"recompute": "full"}
SHARDED = {"dp": 2, "mp": 2, "zero": 3}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


LAYOUTS = [
    {},
    {"mbs": 4},
    {"dp": 2},
    {"mp": 2},
    {"mp": 4},
    {"pp": 2},
    {"pp": 4},
    {"pp": 4, "mbs": 4},
    {"pp": 2, "interleave": 2},
    {"mp": 2, "pp": 2, "scatter_gather": True},
    {"dp": 2, "zero": 1},
    {"dp": 2, "zero": 2},
    {"dp": 2, "zero": 3},
    {"recompute": "selective"},
    FULL,
    FULL | {"recompute_layers": 2},
    FULL | {"mp": 2, "partition_activations": True},
    FULL | {"recompute_block": 2, "pp": 2},
    FULL | {"recompute_block": 1, "pp": 2, "interleave": 2},
    slow(SHARDED | FULL | {"recompute_block": 2, "partition_activations": True}),
    slow(SHARDED | {"recompute": "selective"}),
    slow(SHARDED | FULL | {"partition_activations": True, "recompute_layers": 3}),
    {"dp": 2, "pp": 4, "zero": 1},
    {"dp": 2, "pp": 4, "zero": 2, "recompute": "selective"},
    TOGETHER,
    TOGETHER | {"zero": 0},
    TOGETHER | {"zero": 2, "partition_activations": True},
]


def label(layout):
    return "-".join(f"{knob}={value}" for knob, value in layout.items()) or "alone"


def assert_follows(seen, reference, rel):
    losses, norms = reference
    for rank in seen:
        applied = [step for step in rank.steps if not step.skipped]
        assert [step.loss for step in applied] == pytest.approx(losses, rel=rel)
        assert [step.grad_norm for step in applied] == pytest.approx(norms, rel=rel)


@pytest.mark.parametrize("layout", LAYOUTS, ids=label)
def test_loss_and_norm_match_a_single_process(layout, observe, single_process):
    assert_follows(observe(**layout), single_process(), rel=2e-5)


@pytest.mark.parametrize("layout", LAYOUTS, ids=label)
def test_recorded_calls_keep_nccls_rules(layout, observe):
    transfers = play([rank.calls for rank in observe(**layout)])
    assert (transfers > 0) == (layout.get("pp", 1) > 1)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="--compile on CPU needs a recent torch")
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler on CPU")
@pytest.mark.parametrize(
    ("arch", "layout", "graphs"),
    [
        # A recomputed layer first runs without gradients, which is a graph of its own.
        ("gpt", FULL | {"mp": 2, "pp": 2, "recompute_block": 1}, 2),
        ("llama", {"dp": 2, "zero": 3, "recompute": "selective"}, 1),
    ],
    ids=["mp-pp-block", "zero3-selective"],
)
def test_compiled_layers_share_their_graphs_and_match_a_single_process(
    arch, layout, graphs, observe, single_process
):
    seen = observe(arch=arch, compile=True, **layout)
    assert {rank.graphs for rank in seen} == {graphs}
    assert_follows(seen, single_process(arch=arch), rel=2e-5)


def test_the_recording_holds_every_kind_of_traffic(observe):
    calls = observe(**TOGETHER)[0].calls
    kinds = {(call.group.ranks, call.signature[0]) for call in calls if type(call) is Collective}
    assert kinds >= {
        ((0, 1), "allreduce_"),  # mp
        ((0, 1), "_allgather_base_"),  # scatter-gather
        ((0, 2), "allreduce_"),  # ZeRO's reduction
        ((0, 2), "_allgather_base_"),  # ZeRO's new weights
        ((0, 4), "allreduce_"),  # the tied embedding
        ((0, 1, 4, 5), "allreduce_"),  # the norm
    }
    assert any(type(call) is Batch for call in calls)


def test_one_handle_for_a_batch_as_nccl_gives(observe, single_process):
    seen = observe(fault="coalesce", pp=2, interleave=2)
    assert_follows(seen, single_process(), rel=2e-5)


@pytest.mark.parametrize(
    "layout", [TOGETHER | {"zero": 0}, TOGETHER, LAYOUTS[-1]], ids=["zero0", "zero1", "zero2"]
)
def test_tied_embeddings_stay_equal_across_stages(layout, observe):
    seen = observe(**layout)
    for first, last in zip(seen[:4], seen[4:], strict=True):
        history = [weights["tied.weight"] for weights in first.weights]
        assert history == [weights["tied.weight"] for weights in last.weights]
        assert len(set(history)) == len(history), "and they do train"


def test_a_rank_builds_only_its_shard(observe):
    whole = observe()[0].parameters
    assert max(rank.parameters for rank in observe(**TOGETHER)) < 0.4 * whole


@pytest.mark.parametrize(
    "layout",
    [{"recompute": "selective"}, FULL | {"dp": 2, "pp": 2, "interleave": 2}],
    ids=label,
)
def test_dropout_matches_a_single_process(layout, observe, single_process):
    assert single_process(dropout=0.3) != single_process()
    assert_follows(observe(dropout=0.3, **layout), single_process(dropout=0.3), rel=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [{"recompute": "selective"}, FULL | {"partition_activations": True, "pp": 2}],
    ids=label,
)
def test_dropout_under_mp_survives_recompute_and_keeps_ranks_alike(layout, observe):
    steps = observe(dropout=0.3, mp=2)[0].steps
    seen = observe(dropout=0.3, mp=2, **layout)
    assert_follows(seen, ([s.loss for s in steps], [s.grad_norm for s in steps]), rel=2e-5)
    left, right = seen[0].weights[-1], seen[1].weights[-1]
    shared = [name for name in left if "norm" in name or "positions" in name]
    assert shared
    assert [left[name] for name in shared] == [right[name] for name in shared]


HALF = [slow(SHARDED), *({"dp": 2, "pp": 2, "zero": zero} for zero in (1, 2))]
HALF += [{"mp": 2, "pp": 2, "zero": 0}]


@pytest.mark.parametrize("layout", HALF, ids=label)
def test_bf16_follows_fp32(layout, observe, single_process):
    assert_follows(observe(precision="bf16", **layout), single_process(), rel=0.04)


@pytest.mark.parametrize("layout", HALF, ids=label)
def test_fp16_scales_the_loss_once_and_an_overflow_skips_everywhere(
    layout, observe, single_process
):
    seen = observe(fault="overflow", precision="fp16", **layout)
    for rank in seen:
        assert [step.skipped for step in rank.steps] == [True, False, False, False, False]
        assert rank.loss_scales == [1024, 512, 512, 512, 512, 512]
        assert rank.weights[0] == rank.weights[1]
    # Scaled twice, or not at all, the norm would be out by a factor of 512.
    assert_follows(seen, single_process(), rel=0.01)
    play([rank.calls for rank in seen])
