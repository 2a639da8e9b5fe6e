"""Which layouts surely need at least the memory of another. In doubt, the answer is no."""

from collections.abc import Hashable, Sequence
from operator import attrgetter

from tuner.knobs.knob import Knob
from tuner.knobs.layout import CORE, GBS, MBS, RECOMPUTE, RECOMPUTE_LAYERS, ZERO, Layout

_HAVE_OWN_TEST = (GBS, MBS, ZERO, RECOMPUTE, RECOMPUTE_LAYERS)


class Dominance:
    """Compares the memory needs of effective layouts of one model."""

    def __init__(self, layers: int, own_knobs: Sequence[Knob] = ()) -> None:
        self._layers = layers
        others = [knob for knob in (*CORE, *own_knobs) if knob not in _HAVE_OWN_TEST]
        self._monotonic = [knob for knob in others if knob.memory != "unknown"]
        self._compared = {knob.name for knob in self._monotonic}
        self._fixed = attrgetter(*(k.name for k in CORE if k in others and k.memory == "unknown"))

    def family(self, x: Layout) -> Hashable:
        """The layout's values with an unknown effect on memory. Comparable layouts share them."""
        return self._fixed(x), tuple(pair for pair in x.own if pair[0] not in self._compared)

    def needs_at_least(self, a: Layout, b: Layout) -> bool:
        """True if `a` surely needs at least the memory of `b`, so it cannot fit if `b` did not."""
        return (
            self.family(a) == self.family(b)
            and _batch_at_least(a, b)
            and _state_at_least(a, b, self._layers)
            and _activations_at_least(a, b, self._layers)
            and all(_need(knob, a) >= _need(knob, b) for knob in self._monotonic)
        )


def _need(knob: Knob, layout: Layout) -> float:
    """A number that rises with the memory that this knob's value takes."""
    return knob.rank(layout[knob]) * (1 if knob.memory == "rises" else -1)


def _batch_at_least(a: Layout, b: Layout) -> bool:
    """True if `a`'s micro-batches in flight take at least the memory of `b`'s."""
    # With no more micro-batches than stages, the first stage ends its forwards before it holds
    # any gradient, so a larger micro-batch can have the lower peak.
    return a.mbs >= b.mbs and (a.micro_batches >= b.micro_batches or a.micro_batches > a.pp)


def _state_at_least(a: Layout, b: Layout, layers: int) -> bool:
    """True if `a`'s ZeRO stage keeps at least as much model state on a GPU as `b`'s."""
    # ZeRO adds buffers. They can outweigh what 2 and 3 save over the stage below, and what 1
    # saves on a stage of one layer.
    return a.zero == b.zero or ((a.zero, b.zero) == (0, 1) and layers // a.pp > 1)


def _activations_at_least(a: Layout, b: Layout, layers: int) -> bool:
    """True if `a`'s recomputation keeps at least as many activations as `b`'s."""
    if a.recompute == b.recompute:
        return a.recompute_layers == b.recompute_layers
    if b.recompute == "full":
        # Recomputing a span rebuilds all of its activations, so a stage needs more than one span.
        has_spans = layers // a.pp > b.recompute_layers
        return has_spans and (a.recompute == "none" or b.recompute_layers == 1)
    return (a.recompute, b.recompute) == ("none", "selective")
