"""Layouts as Optuna parameters.

Every knob is an integer: a study may widen an integer's bounds, but never change a category.
"""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

from optuna.distributions import BaseDistribution, IntDistribution

from tuner.space.layout import KNOBS, Layout
from tuner.spec.schema import Recompute

_RECOMPUTE = get_args(Recompute)
_OFF = Layout()


def encode(layout: Layout) -> dict[str, int]:
    values = {knob: getattr(layout, knob) for knob in KNOBS}
    values["recompute"] = _RECOMPUTE.index(layout.recompute)
    return {knob: int(value) for knob, value in values.items()}


def decode(params: Mapping[str, int]) -> Layout:
    values: dict[str, Any] = {knob: type(getattr(_OFF, knob))(params[knob]) for knob in KNOBS}
    return Layout(**values | {"recompute": _RECOMPUTE[params["recompute"]]})


def _is_size(knob: str) -> bool:
    """Sizes count from 1 and matter by ratio; switches and levels count from 0."""
    return encode(_OFF)[knob] == 1


def distributions(layouts: Sequence[Layout]) -> dict[str, BaseDistribution]:
    columns = zip(*(encode(layout).values() for layout in layouts), strict=True)
    return {
        knob: IntDistribution(min(values), max(values), log=_is_size(knob))
        for knob, values in zip(KNOBS, columns, strict=True)
    }
