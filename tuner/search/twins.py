"""Layouts that differ only in how much they recompute.

Recomputing buys memory with time. It can win only where the twin that does less of it cannot run.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from tuner.predict.arrays import Array
from tuner.space.dominance import family
from tuner.space.layout import Layout

_LEVELS = {"none": 0, "selective": 1, "full": 2}


class Twins:
    def __init__(self, space: Sequence[Layout]) -> None:
        groups: dict[Hashable, int] = {}
        self._group = np.array(
            [groups.setdefault((family(x), x.gbs, x.mbs, x.zero), len(groups)) for x in space]
        )
        self._level = np.array([_LEVELS[x.recompute] + x.partition_activations for x in space])
        self._shape = len(groups), len(_LEVELS) + 2

    def chance_of_a_faster(self, chance_to_run: Array) -> Array:
        """For each layout of the space, that a twin which recomputes less runs."""
        above = np.zeros(self._shape)
        np.maximum.at(above, (self._group, self._level + 1), chance_to_run)
        chance: Array = np.maximum.accumulate(above, axis=1)[self._group, self._level]
        return chance
