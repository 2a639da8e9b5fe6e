"""A knob's declaration.

Its validation, its word in `--layout`, its printed name, its coding for Optuna, the sampler's
features and what an out-of-memory failure rules out all follow from it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

Value = bool | int | float | str
Recompute = Literal["none", "selective", "full"]
SWITCH = (False, True)


@dataclass(frozen=True, slots=True)
class KnobValues:
    """The values that a `Layout` holds, which are all that a knob's declaration may read.

    The core knobs are typed fields, since rules read them for up to 500,000 layouts.
    """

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
    own: tuple[tuple[str, Value], ...] = ()  # the user's own knobs, then the trainer's own

    def __getitem__(self, knob: "Knob") -> Any:
        if knob.name in self.__dataclass_fields__:
            return getattr(self, knob.name)
        for name, value in self.own:
            if name == knob.name:
                return value
        return knob.default


@dataclass(frozen=True, eq=False)
class Knob:
    """One setting that the search may change."""

    name: str
    help: str
    # The value that means off. A user's own knob has None, so every layout names its value.
    default: Value | None = 1
    values: tuple[Value, ...] = ()  # in rising order; empty for a size, which is any count
    applies: Callable[[KnobValues], bool] | None = None  # whether it has an effect in a layout
    memory: Literal["unknown", "rises", "falls"] = "unknown"  # as its value rises
    # The distance in the sampler's kernel between neighbouring values, or a size and its double.
    distance: float = 0.6
    is_searched: bool = True  # whether it is searched if the spec does not name it
    synonyms: tuple[str, ...] = ()
    label: str | None = None  # the word that a switch prints when it is on
    # Every value of a structure's knobs is enumerated. A switch is changed one at a time.
    level: Literal["structure", "switch"] = "structure"
    expert: Value | None = None  # the value that a search starts from, if not the default
    is_lossy: bool = False  # it lowers the precision
    needs_gpu: bool = False  # so a study on CPU ranks searches it only if the spec says so
    # Standard deviations of a value's effect on log time and log memory, beyond the cost models'.
    time_sd: float = 0.05
    memory_sd: float = 0.05
    start_s: float = 0  # what turning it on is assumed to add to a launch
    # The findings, by their kind or else their cause, for which it is tried. It then waits for one.
    cures: tuple[str, ...] = ()
    words: str | None = None  # a regular expression for its names in a trainer's errors

    @property
    def is_switch(self) -> bool:
        """True if the knob is a boolean: either on or off."""
        return isinstance(self.default, bool)

    def has_effect(self, layout: KnobValues) -> bool:
        """False if the layout's other knobs leave this one nothing to do."""
        return self.applies is None or self.applies(layout)

    def rank(self, value: Value | None) -> float:
        """A number that orders the knob's values."""
        return self.values.index(value) if self.values else float(value or 0)

    def word(self, value: Value | None) -> str:
        """The word for this value in a printed layout, as in `zero1` or `recompute=full`."""
        if self.is_switch:
            return self.label or self.name.replace("_", "-")
        return f"{self.name}={value}" if isinstance(value, str) else f"{self.name}{value}"


def users_knob(name: str, values: Sequence[Value]) -> Knob:
    """A knob of the user's own, of which nothing is known but its values."""
    return Knob(name, "A knob of the user's own.", None, tuple(dict.fromkeys(values)))
