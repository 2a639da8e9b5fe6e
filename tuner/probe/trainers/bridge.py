"""The probe in Megatron-Bridge: the recipe, once the command's overrides are in it."""

from __future__ import annotations

from functools import partial
from typing import Any

from .. import after_import, leave
from ..asking import answer, plain_fields

_SECTIONS = (
    "model",
    "train",
    "optimizer",
    "ddp",
    "comm_overlap",
    "checkpoint",
    "logger",
    "dataset",
)


def install() -> None:
    """Registers the patches."""
    for name in ("pretrain", "finetune"):
        after_import(f"megatron.bridge.training.{name}", partial(_replace, name))


def _replace(name: str, module: Any) -> None:
    setattr(module, name, _describe)


def _describe(config: Any, *_: Any, **__: Any) -> None:
    holders = {name: getattr(config, name, None) for name in _SECTIONS}
    recipe = {name: plain_fields(holder) for name, holder in holders.items() if holder is not None}
    if hasattr(config.model, "transformer"):  # newer configs nest Megatron's own
        recipe["model"] = {**plain_fields(config.model.transformer), **recipe["model"]}
    for name in ("moe_layer_freq", "recompute_modules", "pipeline_model_parallel_layout"):
        if isinstance(value := getattr(config.model, name, None), list):
            recipe["model"][name] = value
    mixed = config.mixed_precision
    answer(
        recipe=recipe, precision=mixed if isinstance(mixed, str) else mixed and plain_fields(mixed)
    )
    leave()
