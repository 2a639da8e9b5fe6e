"""Layouts as Optuna parameters.

Every knob is an integer: a study may widen an integer's bounds, but never change a category.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from optuna.distributions import BaseDistribution, IntDistribution

from tuner.knobs.knob import Value
from tuner.knobs.layout import CORE, Layout


class Coding:
    """Encodes the layouts of one space as integers, and decodes them."""

    def __init__(self, space: Sequence[Layout]) -> None:
        self._owns: dict[tuple[tuple[str, Value], ...], None] = {}
        self.distributions: dict[str, BaseDistribution] = {}
        for knob in CORE:
            codes = [int(knob.rank(value)) for value in {getattr(x, knob.name) for x in space}]
            if isinstance(knob.default, str):
                codes = list(range(len(knob.values)))
            is_size = not knob.values  # sizes matter by their ratio
            self.distributions[knob.name] = IntDistribution(min(codes), max(codes), log=is_size)
        self.add(space)

    def add(self, layouts: Sequence[Layout]) -> None:
        """Takes in more layouts, which differ from the space's only in their own knobs."""
        owns = self._owns | dict.fromkeys(layout.own for layout in layouts)
        if len(owns) == len(self._owns):
            return
        self._owns = owns
        # An own knob is coded by its value's place in this list, where None is its default.
        self._own_values: dict[str, list[Value | None]] = {
            name: list(dict.fromkeys(dict(own).get(name) for own in owns))
            for name in dict.fromkeys(name for own in owns for name, _ in own)
        }
        self._decoded = {tuple(self._encode_own(Layout(own=own)).values()): own for own in owns}
        for name, values in self._own_values.items():
            self.distributions[name] = IntDistribution(0, len(values) - 1)

    def encode(self, layout: Layout) -> dict[str, int]:
        """The layout's Optuna parameters, by knob name."""
        return {k.name: int(k.rank(layout[k])) for k in CORE} | self._encode_own(layout)

    def decode(self, params: Mapping[str, int]) -> Layout:
        """The layout that `encode` gave these parameters for."""
        core = {k.name: k.values[params[k.name]] if k.values else params[k.name] for k in CORE}
        own = self._decoded[tuple(params[name] for name in self._own_values)]
        return replace(Layout.of(core), own=own)

    def _encode_own(self, layout: Layout) -> dict[str, int]:
        """Each own knob's code: the index of its value among those in the space."""
        own = dict(layout.own)
        return {name: values.index(own.get(name)) for name, values in self._own_values.items()}
