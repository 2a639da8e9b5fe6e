"""Layouts that differ only in how much they recompute."""

from collections.abc import Hashable, Sequence
from operator import attrgetter

import numpy as np

from tuner.cost.arrays import Array
from tuner.knobs.knob import Value
from tuner.knobs.layout import CORE, RECOMPUTE, RECOMPUTE_LAYERS, Layout
from tuner.knobs.switches import RECOMPUTE_BLOCK, RECOMPUTE_EVERY, RECOMPUTE_MODULES

# The knobs that buy memory with time.
_SAVERS = (RECOMPUTE, *(knob for knob in CORE if knob.is_switch and knob.memory == "falls"))
_SAVER_VALUES = attrgetter(*(knob.name for knob in _SAVERS))
_DIALS = (RECOMPUTE_BLOCK.name, RECOMPUTE_EVERY.name, RECOMPUTE_MODULES.name)
_OTHER_KNOBS = attrgetter(*(k.name for k in CORE if k not in (*_SAVERS, RECOMPUTE_LAYERS)))


class RecomputeVariants:
    """Groups of layouts that differ only in how much they recompute.

    Recomputing buys memory with time. It can win only where a variant with less of it cannot run.
    """

    def __init__(self, space: Sequence[Layout]) -> None:
        self._groups: dict[Hashable, int] = {}
        self._group = self._level = np.zeros(0, dtype=np.intp)
        self.add(space)

    def add(self, layouts: Sequence[Layout]) -> None:
        """Takes in more layouts, after those that it has."""
        groups, owns = self._groups, {x.own for x in layouts}
        apart = {own: tuple(pair for pair in own if pair[0] not in _DIALS) for own in owns}
        keys = ((_OTHER_KNOBS(x), apart[x.own]) for x in layouts)
        self._group = np.append(self._group, [groups.setdefault(k, len(groups)) for k in keys])
        levels = {savers: _level_of(savers) for savers in set(map(_SAVER_VALUES, layouts))}
        self._level = np.append(self._level, [levels[_SAVER_VALUES(x)] for x in layouts])
        self._shape = len(groups), self._level.max() + 2

    def chance_of_faster(self, chance_to_run: Array) -> Array:
        """For each layout, the highest chance to run among its variants that recompute less.

        `chance_to_run` and the result have one value for each layout of the space, in its order.
        """
        above = np.zeros(self._shape)
        np.maximum.at(above, (self._group, self._level + 1), chance_to_run)
        chance: Array = np.maximum.accumulate(above, axis=1)[self._group, self._level]
        return chance


def _level_of(values: Sequence[Value]) -> int:
    """How much a layout with these values of `_SAVERS` recomputes, as a rank."""
    return int(sum(knob.rank(value) for knob, value in zip(_SAVERS, values, strict=True)))
