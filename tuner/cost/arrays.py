"""Layouts as columns: arrays with one value for each layout, so all are computed at once."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, reduce
from operator import attrgetter
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tuner.knobs.knob import Knob, Value
from tuner.knobs.layout import CORE_BY_NAME, Layout
from tuner.knobs.switches import ETP, RECOMPUTE_BLOCK, RECOMPUTE_EVERY, SWITCHES

Array = NDArray[np.floating]
Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]


@dataclass(frozen=True)
class Columns:
    """A table: arrays with layouts on their last axis, and `Columns` or dicts of such arrays."""

    def take(self, chosen: Indices | Mask | slice) -> Self:
        """Returns the same columns for the chosen layouts only."""

        def taken(column: Any) -> Any:
            if isinstance(column, dict):
                return {name: taken(each) for name, each in column.items()}
            return column.take(chosen) if isinstance(column, Columns) else column[..., chosen]

        return type(self)(*(taken(getattr(self, field.name)) for field in fields(self)))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Concatenates the layouts of several tables, in order."""

        def join(columns: list[Any]) -> Any:
            if isinstance(columns[0], dict):
                return {name: join([each[name] for each in columns]) for name in columns[0]}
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
    """The knobs of many layouts. Switches are 0 or 1, and 0 wherever they have no effect."""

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
    switches: Array  # a row for each of `SWITCHES`, with the place of its value

    @classmethod
    def of(cls, layouts: Sequence[Layout]) -> "LayoutColumns":
        """Builds the columns from each layout's effective knob values."""
        numbers = attrgetter(*(field.name for field in fields(cls)[:-3]))
        rows = [
            (*numbers(x), x.recompute == "selective", x.recompute == "full")
            for x in map(Layout.effective, layouts)
        ]
        core = np.array(rows, dtype=np.float64).reshape(-1, len(fields(cls)) - 1).T
        return cls(*[*core, own_columns(layouts, SWITCHES)])

    def __getitem__(self, switch: Knob) -> Array:
        """The place of each layout's value among the switch's: 0 is its default."""
        row: Array = self.switches[SWITCHES.index(switch)]
        return row

    def has(self, switch: Knob, value: Value) -> Array:
        """1 for each layout in which the switch has this value, and 0 for the others."""
        return np.where(self[switch] == switch.rank(value), 1.0, 0.0)

    @property
    def etp(self) -> Array:
        """The number of ranks that split each expert."""
        stated = np.array(ETP.values, dtype=np.float64)[self[ETP].astype(int)]
        return np.where(stated > 0, stated, self.mp)

    @property
    def expert_replicas(self) -> Array:
        """The number of ranks that hold the same experts. Experts fold over mp and cp too."""
        return np.maximum(1, self.replicas * self.mp / (self.ep * self.etp))

    @property
    def partly(self) -> Array:
        """1 where every layer recomputes a part of itself."""
        return np.where(self[RECOMPUTE_EVERY], 0, self.selective)

    def redone(self, layers: int) -> Array:
        """The share of a model's `layers` that is recomputed whole."""
        block, every = self[RECOMPUTE_BLOCK], self[RECOMPUTE_EVERY]
        in_block = np.minimum(1, block / np.ceil(layers / (self.pp * self.interleave)))
        return np.select([block > 0, every > 0], [in_block, 1 / np.maximum(1, every)], self.full)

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


def own_columns(layouts: Sequence[Layout], knobs: Sequence[Knob]) -> Array:
    """A row for each own knob, with the place of each layout's value; 0 for one that it lacks."""
    owns: dict[tuple[tuple[str, Value], ...], int] = {}
    places = [owns.setdefault(x.own, len(owns)) for x in layouts]
    ranks = [{value: n for n, value in enumerate(knob.values)} for knob in knobs]
    rows = [
        [rank.get(own.get(knob.name, ""), 0) for knob, rank in zip(knobs, ranks, strict=True)]
        for own in map(dict, owns)
    ]
    columns: Array = np.array(rows, dtype=np.float64).reshape(len(owns), len(knobs))[places].T
    return columns


def group_ids(layouts: Sequence[Layout], ignored: Collection[str]) -> Array:
    """A number that is the same in layouts that differ only in the knobs of these names."""
    core = attrgetter(*(name for name in CORE_BY_NAME if name not in ignored))
    owns = {own: tuple(p for p in own if p[0] not in ignored) for own in {x.own for x in layouts}}
    return np.array([hash((core(x), owns[x.own])) >> 12 for x in layouts], float)  # 52 bits
