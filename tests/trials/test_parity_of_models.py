"""Llama, experts, NeoX and ViT train as a single process does, with calls that NCCL would end."""

import pytest

from tests.support.nccl_rules import play
from tests.trials.test_parity import assert_follows, label

MODELS = {
    "gpt": {},
    "neox": {"arch": "neox", "rotary_share": 0.5},
    "llama": {"arch": "llama", "kv_heads": 2},
    "qwen": {"arch": "llama", "kv_heads": 2, "head_size": 8, "qkv_bias": True, "qk_norm": True},
    "moe": {"arch": "llama", "kv_heads": 2, "experts": 4, "ffn": 16},
    "vit": {"arch": "vit", "image": 6, "patch": 2, "vocab": 10},
}
SP, FULL, SELECTIVE = (
    {"mp": 2, "sequence_parallel": True},
    {"recompute": "full"},
    {"recompute": "selective"},
)
CASES = [
    ("gpt", SP | {"cp": 2, "mbs": 2}),
    ("neox", {"mp": 2, "pp": 2}),
    ("qwen", {"mp": 2, "cp": 2, "mbs": 2}),
    ("llama", SP | {"mbs": 2}),
    ("llama", {"cp": 4, "mbs": 2}),
    ("llama", SP | FULL | {"cp": 2, "pp": 2, "interleave": 2, "zero": 1, "mbs": 2}),
    ("llama", SELECTIVE | {"cp": 2, "dp": 2, "zero": 2, "mbs": 2}),
    ("llama", SP | {"cp": 2, "zero": 3, "mbs": 4}),
    ("moe", SP | {"mbs": 2}),
    ("moe", {"cp": 2, "mbs": 2}),
    ("moe", {"dp": 2, "ep": 2}),
    ("moe", {"dp": 2, "ep": 2, "mp": 2, "mbs": 2}),
    ("moe", SELECTIVE | {"dp": 4, "ep": 2, "zero": 2}),
    ("moe", FULL | {"dp": 2, "cp": 2, "ep": 4, "zero": 1, "mbs": 2}),
    ("moe", SP | {"cp": 2, "ep": 2, "pp": 2, "interleave": 2, "zero": 1, "mbs": 2}),
    ("moe", {"dp": 2, "zero": 3, "mbs": 4}),
    ("vit", SELECTIVE | {"dp": 2, "zero": 3, "mbs": 4}),
    ("vit", SP | {"dp": 2, "zero": 2, "mbs": 2}),
    (
        "vit",
        FULL
        | {"dp": 2, "mp": 2, "pp": 2, "interleave": 2, "zero": 1, "mbs": 2}
        | {"scatter_gather": True, "partition_activations": True},
    ),
]


@pytest.mark.parametrize(
    ("model", "layout"), CASES, ids=lambda x: x if x in [*MODELS] else label(x)
)
@pytest.mark.slow
def test_loss_and_norm_match_a_single_process(model, layout, observe, single_process):
    seen = observe(**MODELS[model], **layout)
    assert_follows(seen, single_process(**MODELS[model]), rel=5e-5)
    play([rank.calls for rank in seen])


@pytest.mark.parametrize("zero", [0, 1])
def test_an_overflow_in_one_ranks_experts_skips_the_step_everywhere(zero, observe, single_process):
    model = MODELS["moe"] | {"balanced_routing": True}  # half precision would choose other experts
    seen = observe(fault="expert-overflow", precision="fp16", dp=2, ep=2, mbs=4, zero=zero, **model)
    for rank in seen:
        assert [step.skipped for step in rank.steps] == [True, False, False, False, False]
    assert_follows(seen, single_process(**model), rel=0.01)
