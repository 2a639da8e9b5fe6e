"""The probe in torchtitan: the config that it resolves, and its verdict on each candidate."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from .. import after_import
from ..asking import answer, judge, plain_fields

_SECTIONS = ("training", "parallelism", "compile")
_POLICIES = {"FullAC": "full", "MemoryBudgetAC": "memory-budget", "NoneType": "none"}


def install() -> None:
    """Registers the patches."""
    after_import("torchtitan.config.manager", _patch_manager)


def _patch_manager(module: Any) -> None:
    parse = module.ConfigManager.parse_args

    def parse_and_answer(manager: Any, *positional: Any, **named: Any) -> None:
        config = parse(manager, *positional, **named)
        found = {
            f"{section}.{name}": value
            for section in _SECTIONS
            for name, value in plain_fields(getattr(config, section)).items()
        }
        policy = type(config.activation_checkpoint).__qualname__.partition(".")[0]
        found["activation_checkpoint.mode"] = _POLICIES.get(policy, "selective")
        answer(config=found)
        with suppress(AttributeError, TypeError):  # a family with layers of another kind
            answer(model=_shape(config.model_spec.model))
        judge(lambda: parse(manager))

    module.ConfigManager.parse_args = parse_and_answer


def _shape(model: Any) -> dict[str, Any]:
    """A decoder's config, by the keys of a spec's `model`."""
    (attention,) = {type(layer.attention): layer.attention for layer in model.layers}.values()
    dense = [each.feed_forward for each in model.layers if getattr(each, "feed_forward", None)]
    sparse = [each.moe for each in model.layers if getattr(each, "moe", None)]
    shape = {
        "layers": len(model.layers),
        "hidden": model.dim,
        "vocab": model.vocab_size,
        "tied_embeddings": model.enable_weight_tying,
        "heads": attention.n_heads,
        "kv_heads": getattr(attention, "n_kv_heads", None),
        "head_size": getattr(attention, "qk_nope_head_dim", None) or attention.head_dim,
        "qk_norm": getattr(attention, "qk_norm", None) is not None,
        "kv_rank": getattr(attention, "kv_lora_rank", None),
        "q_rank": getattr(attention, "q_lora_rank", None) or None,
        "rope_head_size": getattr(attention, "qk_rope_head_dim", None),
        "value_head_size": getattr(attention, "v_head_dim", None),
        "dense_ffn" if sparse else "ffn": dense[0].w1.out_features if dense else None,
    }
    for moe in sparse[:1]:
        shape.update(experts=moe.num_experts, top_k=moe.router.top_k)
        shape.update(
            ffn=moe.routed_experts.inner_experts.hidden_dim, dense_layers=len(dense) or None
        )
        shape.update(shared_ffn=moe.shared_experts and moe.shared_experts.w1.out_features)
    return {name: value for name, value in shape.items() if value is not None}
