"""The core knobs, which all trainers share, and the layout: one value for each knob."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, get_args

from tuner.knobs.knob import SWITCH, Knob, KnobValues, Recompute, Value
from tuner.knobs.switches import SWITCHES_BY_NAME

MP = Knob("mp", "Tensor parallelism: splits heads, the MLP and the vocabulary.", synonyms=("tp",))
PP = Knob("pp", "Pipeline stages, under the 1F1B schedule.", distance=0.3)
CP = Knob("cp", "Context parallelism: splits each sequence.", is_searched=False)
DP = Knob("dp", "Data parallelism.", distance=0)  # the other sizes decide it
EP = Knob("ep", "Expert parallelism: spreads the experts over ranks of dp x cp.")
GBS = Knob("gbs", "Sequences in a step.", distance=0.5)
MBS = Knob("mbs", "Sequences in a micro-batch.", memory="rises", distance=0.5)
INTERLEAVE = Knob(
    "interleave",
    "Model chunks on each stage. Divides the pipeline's bubble, and multiplies its transfers.",
)
SCATTER_GATHER = Knob(
    "scatter_gather",
    "Each mp rank sends its slice to the next stage, which gathers the whole.",
    default=False,
    values=SWITCH,
    applies=lambda x: x.mp > 1 and x.pp > 1,
    distance=0.4,
)
ZERO = Knob(
    "zero",
    "Splits optimizer state (1), gradients too (2) and weights too (3) over dp.",
    default=0,
    values=(0, 1, 2, 3),
    applies=lambda x: x.dp * x.cp > 1,
    memory="falls",
)
RECOMPUTE = Knob(
    "recompute",
    "Selective recomputes the attention core and the MLP's activation; full keeps only each "
    "checkpoint's input.",
    default="none",
    values=get_args(Recompute),
    memory="falls",
)
RECOMPUTE_LAYERS = Knob(
    "recompute_layers",
    "Layers in a checkpoint.",
    applies=lambda x: x.recompute == "full",
    memory="rises",
    distance=0.2,
)
PARTITION_ACTIVATIONS = Knob(
    "partition_activations",
    "Splits each checkpoint's input over mp.",
    default=False,
    values=SWITCH,
    applies=lambda x: x.recompute == "full" and x.mp > 1,
    memory="falls",
    distance=0.3,
    label="partitioned",
)
SEQUENCE_PARALLEL = Knob(
    "sequence_parallel",
    "Splits the activations between blocks over mp.",
    default=False,
    values=SWITCH,
    applies=lambda x: x.mp > 1,
    is_searched=False,
)

# In the order of enumeration: a knob's rules and its range read only the knobs before it.
CORE = (
    *(MP, PP, CP, DP, EP, GBS, MBS, INTERLEAVE, SCATTER_GATHER, ZERO),
    *(RECOMPUTE, RECOMPUTE_LAYERS, PARTITION_ACTIVATIONS, SEQUENCE_PARALLEL),
)
CORE_BY_NAME = {knob.name: knob for knob in CORE}
SYNONYMS = {word: knob.name for knob in CORE for word in knob.synonyms}
_CORE_VALUES = attrgetter(*CORE_BY_NAME)
_PLACES = {name: place for place, name in enumerate(CORE_BY_NAME)}
_CONDITIONAL = tuple(knob for knob in CORE if knob.applies)
_PRINTED_IF_ON = (*CORE[CORE.index(INTERLEAVE) :], CP, EP)


@dataclass(frozen=True, slots=True)
class Layout(KnobValues):
    """One value for each knob, as `layout[knob]`. A knob that it does not hold has its default."""

    @classmethod
    def of(cls, values: Mapping[str, Any], own_knobs: Sequence[Knob] = ()) -> "Layout":
        """The layout with these values by name. A user's own knob defaults to its first value."""
        layout = cls(**{name: values[name] for name in CORE_BY_NAME if name in values})
        for knob in own_knobs:
            unnamed = knob.values[0] if knob.default is None else knob.default
            layout = layout.with_value(knob, values.get(knob.name, unnamed))
        return layout

    @property
    def micro_batches(self) -> int:
        """The micro-batches that each replica runs in a step."""
        return self.gbs // (self.dp * self.mbs)

    def as_dict(self) -> dict[str, Value]:
        """The values by name, as JSON output has them."""
        return dict((*zip(CORE_BY_NAME, _CORE_VALUES(self), strict=True), *self.own))

    def with_value(self, knob: Knob, value: Any) -> "Layout":
        """A copy with one knob set. Own knobs are set once each, in their declared order."""
        if self[knob] == value:
            return self
        if knob.name in CORE_BY_NAME:
            values: list[Any] = [*_CORE_VALUES(self), self.own]  # `replace` is much slower
            values[_PLACES[knob.name]] = value
            return Layout(*values)
        return self.with_own((*self.own, (knob.name, value))) if knob.has_effect(self) else self

    def with_micro_batches(self, count: int) -> "Layout":
        """A copy whose global batch is `count` micro-batches on each replica."""
        return self.with_value(GBS, count * self.dp * self.mbs)

    def with_own(self, own: tuple[tuple[str, Value], ...]) -> "Layout":
        """A copy with these own knobs in place of its own."""
        return Layout(*_CORE_VALUES(self), own)  # type: ignore[call-arg]

    def effective(self) -> "Layout":
        """A copy with knobs that have no effect at their defaults, so equal work compares equal."""
        layout = self
        for knob in _CONDITIONAL:
            if getattr(self, knob.name) != knob.default and not knob.has_effect(self):
                layout = layout.with_value(knob, knob.default)
        return layout

    def __str__(self) -> str:
        words = {knob: knob.word(self[knob]) for knob in (DP, MP, PP, MBS, GBS)}
        words |= {k: k.word(self[k]) for k in _PRINTED_IF_ON if self[k] != k.default}
        if words.pop(RECOMPUTE_LAYERS, None) and self.recompute == "full":
            words[RECOMPUTE] += f"/{self.recompute_layers}"
        if self.mp == 1:
            words.pop(SEQUENCE_PARALLEL, None)
        return " ".join([*words.values(), *(own_word(*pair) for pair in self.own)])


def own_word(name: str, value: Value) -> str:
    """An own knob's word in a printed layout. One of tune's switches that is on is its name."""
    is_plain = value is True and name in SWITCHES_BY_NAME
    return name.replace("_", "-") if is_plain else f"{name}={value}"
