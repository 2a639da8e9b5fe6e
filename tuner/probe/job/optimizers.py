"""What a job's optimizers and schedulers are set to, and the gradient that they are to apply."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from .sketch import sketch_of

_LATER_STEPS = (3, 10, 100, 1000, 10_000, 100_000)
_GROUP_KEYS = {"weight_decay": "weight decay", "eps": "epsilon", "momentum": "momentum"}


def _rate(group: dict[str, Any]) -> float:
    """A group's learning rate before any schedule, where a scheduler has noted that."""
    return float(next((group[k] for k in ("initial_lr", "max_lr", "lr") if group.get(k)), 0))


def settings_of(groups: Sequence[dict[str, Any]]) -> dict[str, list[float]]:
    """Each setting's values over the parameter groups."""
    found = {"learning rate": [_rate(group) for group in groups]}
    found["betas"] = [float(beta) for group in groups for beta in group.get("betas") or ()]
    for key, name in _GROUP_KEYS.items():
        found[name] = [each[key] for each in groups if isinstance(each.get(key), (int, float))]
    return found


def schedule_of(schedulers: Iterable[Any]) -> list[float]:
    """Numbers that describe the schedules: their settings, or their factors at later steps."""
    found = []
    for scheduler in schedulers:
        fields = {k: v for k, v in vars(scheduler).items() if k[0] != "_" and k != "last_epoch"}
        found += [float(value) for value in fields.values() if isinstance(value, (int, float))]
        for factor in fields.get("lr_lambdas", ()):
            with suppress(Exception):  # it need not be defined past the run's end
                for step in _LATER_STEPS:
                    found.append(float(factor(step)))
    return found


def torchs_parameters(groups: Sequence[dict[str, Any]]) -> Iterator[tuple[Any, Any, Any]]:
    """Each trained parameter once, with its gradient and its group."""
    unique = {id(each): (each, group) for group in groups for each in group["params"]}
    return ((each, each.grad, group) for each, group in unique.values() if each.requires_grad)


def deepspeeds_parameters(engine: Any) -> Iterator[tuple[Any, Any, Any]]:
    """The same under DeepSpeed, whose groups hold flat shards. One is gathered at a time."""
    utils = sys.modules["deepspeed"].utils
    for each in engine.module.parameters():
        if each.requires_grad:
            weights = utils.safe_get_full_fp32_param(each)
            yield each if weights is None else weights, utils.safe_get_full_grad(each), {}


def gradient_of(parameters: Iterable[tuple[Any, Any, Any]]) -> dict[str, Any]:
    """The sketches of the weights and of their gradient, and sums over the trained elements."""
    sums = dict.fromkeys(("trained", "idle", "rates", "decays"), 0.0)
    weights, gradients = [], []
    for parameter, gradient, group in parameters:
        size = parameter.numel()
        weights.append(sketch_of(parameter))
        # Ranks may disagree on which has a gradient, and must still gather the same tensors.
        gradients.append(sketch_of(parameter.detach() * 0 if gradient is None else gradient))
        sums["trained"] += size
        sums["idle"] += size * (not gradients[-1].any())
        sums["rates"] += size * _rate(group)
        sums["decays"] += size * float(group.get("weight_decay") or 0)
    totals = (sys.modules["torch"].stack(each).sum(0).tolist() for each in (weights, gradients))
    return {"sums": sums, **dict(zip(("weights", "gradient"), totals))}  # noqa: B905
