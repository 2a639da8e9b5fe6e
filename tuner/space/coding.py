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
        # These are numbered by their place in a list.
        self._listed: dict[str, list[Any]] = {"recompute": list(get_args(Recompute))}
        for name, value in dict.fromkeys(pair for layout in space for pair in layout.own):
            self._listed.setdefault(name, []).append(value)
        self.distributions: dict[str, BaseDistribution] = {}
        for knob in dict.fromkeys([*KNOBS, *self._listed]):
            values = {getattr(x, knob) for x in space} if knob in KNOBS else self._listed[knob]
            numbers = [self._number(knob, value) for value in values]
            # Sizes count from 1 and matter by ratio; switches and levels count from 0.
            is_size = getattr(_OFF, knob, None) == 1
            self.distributions[knob] = IntDistribution(min(numbers), max(numbers), log=is_size)

    def encode(self, layout: Layout) -> dict[str, int]:
        return {knob: self._number(knob, value) for knob, value in layout.values().items()}

    def decode(self, params: Mapping[str, int]) -> Layout:
        values = {knob: self._value(knob, params[knob]) for knob in self.distributions}
        own = tuple((name, values.pop(name)) for name in self._listed if name not in KNOBS)
        return Layout(**values, own=own)

    def _number(self, knob: str, value: Any) -> int:
        return self._listed[knob].index(value) if knob in self._listed else int(value)

    def _value(self, knob: str, number: int) -> Any:
        listed = self._listed.get(knob)
        return listed[number] if listed else type(getattr(_OFF, knob))(number)
