"""One value for each knob."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

from tuner.spec.fields import Recompute

OwnValue = bool | int | float | str


@dataclass(frozen=True, slots=True)
class Layout:
    """Each default is the knob switched off. Rules and free ranges read earlier fields only."""

    mp: int = 1
    pp: int = 1
    cp: int = 1
    dp: int = 1
    ep: int = 1
    gbs: int = 1
    mbs: int = 1
    interleave: int = 1
    scatter_gather: bool = False
    zero: int = 0
    recompute: Recompute = "none"
    recompute_layers: int = 1
    partition_activations: bool = False
    sequence_parallel: bool = False
    own: tuple[tuple[str, OwnValue], ...] = ()  # knobs that only the spec or table knows

    @property
    def micro_batches(self) -> int:
        return self.gbs // (self.dp * self.mbs)

    def values(self) -> dict[str, OwnValue]:
        return {knob: getattr(self, knob) for knob in KNOBS} | dict(self.own)

    def with_knob(self, knob: str, value: Any) -> "Layout":
        return replace(self, **{knob: value})

    def is_moot(self, knob: str) -> bool:
        """Whether the other knobs leave this one nothing to do."""
        return knob in _HAS_EFFECT and not _HAS_EFFECT[knob](self)

    def effective(self) -> "Layout":
        """With moot knobs off, so that layouts which do the same work are equal."""
        layout = self
        for knob in _HAS_EFFECT:
            if getattr(self, knob) != getattr(_ALL_OFF, knob) and self.is_moot(knob):
                layout = layout.with_knob(knob, getattr(_ALL_OFF, knob))
        return layout

    def __str__(self) -> str:
        recompute = f"recompute={self.recompute}"
        if self.recompute == "full" and self.recompute_layers > 1:
            recompute += f"/{self.recompute_layers}"
        optional = (
            (self.interleave > 1, f"interleave{self.interleave}"),
            (self.scatter_gather, "scatter-gather"),
            (self.zero > 0, f"zero{self.zero}"),
            (self.recompute != "none", recompute),
            (self.partition_activations, "partitioned"),
            (self.sequence_parallel and self.mp > 1, "sequence-parallel"),
            (self.cp > 1, f"cp{self.cp}"),
            (self.ep > 1, f"ep{self.ep}"),
            *((True, f"{name}={value}") for name, value in self.own),
        )
        sizes = f"dp{self.dp} mp{self.mp} pp{self.pp} mbs{self.mbs} gbs{self.gbs}"
        return " ".join([sizes, *(word for is_on, word in optional if is_on)])


KNOBS = tuple(field.name for field in fields(Layout) if field.name != "own")
_ALL_OFF = Layout()
_HAS_EFFECT: dict[str, Callable[[Layout], bool]] = {
    "scatter_gather": lambda x: x.mp > 1 and x.pp > 1,
    "zero": lambda x: x.dp * x.cp > 1,
    "recompute_layers": lambda x: x.recompute == "full",
    "partition_activations": lambda x: x.recompute == "full" and x.mp > 1,
    "sequence_parallel": lambda x: x.mp > 1,
}
