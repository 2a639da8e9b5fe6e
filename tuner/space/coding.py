"""Layouts as Optuna parameters.

Every knob is an integer: a study may widen an integer's bounds, but never change a category.
"""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

from optuna.distributions import BaseDistribution, IntDistribution

from tuner.space.layout import KNOBS, Layout
from tuner.spec.fields import Recompute

_OFF = Layout()


class Coding:
    def __init__(self, space: Sequence[Layout]) -> None:
        # These are numbered by their place in the list.
        self._listed: dict[str, Sequence[object]] = {"recompute": get_args(Recompute)}
        if any(layout.own for layout in space):
            self._listed["own"] = list(dict.fromkeys(layout.own for layout in space))
        self.distributions: dict[str, BaseDistribution] = {}
        for knob in dict.fromkeys([*KNOBS, *self._listed]):
            values = [self._number(knob, value) for value in {getattr(x, knob) for x in space}]
            # Sizes count from 1 and matter by ratio; switches and levels count from 0.
            is_size = getattr(_OFF, knob) == 1
            self.distributions[knob] = IntDistribution(min(values), max(values), log=is_size)

    def encode(self, layout: Layout) -> dict[str, int]:
        return {knob: self._number(knob, getattr(layout, knob)) for knob in self.distributions}

    def decode(self, params: Mapping[str, int]) -> Layout:
        return Layout(**{knob: self._value(knob, params[knob]) for knob in self.distributions})

    def _number(self, knob: str, value: Any) -> int:
        return self._listed[knob].index(value) if knob in self._listed else int(value)

    def _value(self, knob: str, number: int) -> Any:
        listed = self._listed.get(knob)
        return listed[number] if listed else type(getattr(_OFF, knob))(number)
