"""Layouts that differ only in how much they recompute.

Recomputing buys memory with time. It can win only where the twin that does less of it cannot run.
"""

from collections.abc import Hashable, Sequence
from operator import attrgetter

import numpy as np

from tuner.knobs.layout import CORE, RECOMPUTE, RECOMPUTE_LAYERS, Layout
from tuner.predict.arrays import Array

_SAVERS = (RECOMPUTE, *(knob for knob in CORE if knob.is_switch and knob.memory == "falls"))
_SHARED = attrgetter("own", *(k.name for k in CORE if k not in (*_SAVERS, RECOMPUTE_LAYERS)))


class Twins:
    def __init__(self, space: Sequence[Layout]) -> None:
        groups: dict[Hashable, int] = {}
        self._group = np.array([groups.setdefault(_SHARED(x), len(groups)) for x in space])
        self._level = np.array([int(sum(k.rank(x[k]) for k in _SAVERS)) for x in space])
        self._shape = len(groups), self._level.max() + 2

    def chance_of_a_faster(self, chance_to_run: Array) -> Array:
        """For each layout of the space, that a twin which recomputes less runs."""
        above = np.zeros(self._shape)
        np.maximum.at(above, (self._group, self._level + 1), chance_to_run)
        chance: Array = np.maximum.accumulate(above, axis=1)[self._group, self._level]
        return chance
