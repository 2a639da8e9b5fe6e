"""Counts what a rank feeds its model: samples, tokens, and a digest of their values."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

_CHUNK = 2**22


def count(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, float]:
    """The sums for one call of a model. Only padding depends on how a step is cut into calls."""
    text, inputs = _inputs_of(args, kwargs)
    if inputs is None:
        return {}
    inputs = inputs.to_local() if hasattr(inputs, "to_local") else inputs
    mask, places = (text.get(name, ()) for name in ("attention_mask", "position_ids"))
    lengths, is_padded, slots = [inputs[0].numel()] * len(inputs), True, inputs.numel()
    if getattr(mask, "shape", None) == inputs.shape[:2] and inputs.ndim >= 2:
        lengths, inputs, is_padded = mask.bool().sum(1).tolist(), inputs[mask.bool()], False
        slots = mask.numel()
    elif getattr(places, "shape", None) == inputs.shape:  # samples lie end to end in a row
        numbers = (places == 0).flatten().cumsum(0).tolist()
        lengths, is_padded = list(Counter(numbers).values()), False
    padding = slots - sum(lengths) or _trailing(inputs) * is_padded
    parts = inputs.detach().reshape(-1).split(_CHUNK)
    return {
        "calls": 1,
        "samples": len(lengths),
        "tokens": sum(lengths),
        "squares": sum(length**2 for length in lengths),
        "maybe_padded": int(is_padded),
        "padding": padding,
        "slots": slots,
        "floats": int(inputs.is_floating_point()),
        "digest": sum((1e3 * part.double()).sin().sum().item() for part in parts),
    }


def _trailing(ids: Any) -> int:
    """The repeats of one id at the ends of the rows, which is how padding looks with no mask."""
    if ids.ndim != 2 or ids.is_floating_point():
        return 0
    runs = (ids == ids[:, -1].mode().values).flip(1).cumprod(1).sum(1)
    return int(runs[(runs > 1) & (runs < ids.shape[1])].sum())


def shape_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[int]:
    """The first two sizes of a call's input. Either may be the micro-batch."""
    return list(getattr(_inputs_of(args, kwargs)[1], "shape", ())[:2])


def _inputs_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Mapping[str, Any], Any]:
    """A call's named sequences, if any; and their `input_ids`, or else its first tensor."""
    named = (each for each in (kwargs, *args) if isinstance(each, Mapping))
    text: Mapping[str, Any] = next((x for x in named if {"input_ids", "attention_mask"} & {*x}), {})
    return text, next(tensors_in((text.get("input_ids"), args, kwargs)), None)


def tensors_in(value: Any) -> Iterator[Any]:
    """The tensors with rows in a model's inputs or outputs, however they are nested."""
    if isinstance(value, sys.modules["torch"].Tensor):
        if value.ndim and value.numel():
            yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif hasattr(value, "__dataclass_fields__"):
        yield from tensors_in([getattr(value, name, None) for name in value.__dataclass_fields__])
    elif isinstance(value, (list, tuple)):
        for each in value:
            yield from tensors_in(each)
