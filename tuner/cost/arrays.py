"""Layouts as columns: arrays with one value for each layout, so all are computed at once."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property, reduce
from operator import attrgetter
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tuner.knobs.layout import Layout

Array = NDArray[np.floating]
Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]


@dataclass(frozen=True)
class Columns:
    """A table of layouts. Each field is an array with layouts on its last axis, or `Columns`."""

    def take(self, chosen: Indices | Mask | slice) -> Self:
        """Returns the same columns for the chosen layouts only."""

        def taken(column: Any) -> Any:
            return column.take(chosen) if isinstance(column, Columns) else column[..., chosen]

        return type(self)(*(taken(getattr(self, field.name)) for field in fields(self)))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Concatenates the layouts of several tables, in order."""

        def join(columns: list[Any]) -> Any:
            is_nested = isinstance(columns[0], Columns)
            return columns[0].joined(columns) if is_nested else np.concatenate(columns, axis=-1)

        return cls(*(join([getattr(part, field.name) for part in parts]) for field in fields(cls)))


@dataclass(frozen=True)
class Parts(Columns):
    """Columns that add up to a whole."""

    def items(self) -> list[tuple[str, Array]]:
        """The name and the values of each part."""
        return [(field.name, getattr(self, field.name)) for field in fields(self)]

    @cached_property
    def total(self) -> Array:
        """The sum of the parts, for each layout."""
        return reduce(np.add, (part for _, part in self.items()))


@dataclass(frozen=True)
class LayoutColumns(Columns):
    """The core knobs of many layouts. Switches are 0 or 1, and 0 wherever they have no effect."""

    dp: Array
    mp: Array
    pp: Array
    cp: Array
    ep: Array
    mbs: Array
    gbs: Array
    interleave: Array
    zero: Array
    recompute_layers: Array
    scatter_gather: Array
    sequence_parallel: Array
    partition_activations: Array
    selective: Array
    full: Array

    @classmethod
    def of(cls, layouts: Sequence[Layout]) -> "LayoutColumns":
        """Builds the columns from each layout's effective knob values."""
        numbers = attrgetter(*(field.name for field in fields(cls)[:-2]))
        rows = [
            (*numbers(x), x.recompute == "selective", x.recompute == "full")
            for x in map(Layout.effective, layouts)
        ]
        return cls(*np.array(rows, dtype=np.float64).reshape(-1, len(fields(cls))).T)

    @property
    def micro_batches(self) -> Array:
        """The number of micro-batches that one pipeline runs in a step."""
        return np.maximum(1, self.gbs / (self.dp * self.mbs))

    @property
    def replicas(self) -> Array:
        """The number of ranks that hold the same weights."""
        return self.dp * self.cp

    @property
    def stream_split(self) -> Array:
        """The number of ranks that split the residual stream: mp under sequence parallelism."""
        return np.where(self.sequence_parallel, self.mp, 1)
