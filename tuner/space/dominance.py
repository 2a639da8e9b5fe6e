"""Which layouts surely need at least the memory of another. In doubt, the answer is no."""

from collections.abc import Hashable

from tuner.space.layout import Layout


def family(x: Layout) -> Hashable:
    """Only layouts of one family are compared."""
    sizes = x.dp, x.mp, x.pp, x.cp, x.ep, x.interleave
    return sizes, x.scatter_gather, x.sequence_parallel, x.own


def needs_at_least(a: Layout, b: Layout, layers: int) -> bool:
    """Whether `a` cannot fit where `b` did not. Both are effective layouts of one model."""
    return (
        family(a) == family(b)
        and _batch_at_least(a, b)
        and _state_at_least(a, b, layers)
        and _activations_at_least(a, b, layers)
    )


def _batch_at_least(a: Layout, b: Layout) -> bool:
    # With no more micro-batches than stages, the first stage ends its forwards before it holds
    # any gradient, so a larger micro-batch can have the lower peak.
    return a.mbs >= b.mbs and (a.micro_batches >= b.micro_batches or a.micro_batches > a.pp)


def _state_at_least(a: Layout, b: Layout, layers: int) -> bool:
    # ZeRO adds buffers. They can outweigh what 2 and 3 save over the stage below, and what 1
    # saves on a stage of one layer.
    return a.zero == b.zero or ((a.zero, b.zero) == (0, 1) and layers // a.pp > 1)


def _activations_at_least(a: Layout, b: Layout, layers: int) -> bool:
    if a.recompute == b.recompute:
        same_span = a.recompute_layers == b.recompute_layers
        return same_span and a.partition_activations <= b.partition_activations
    if b.recompute == "full":
        # Recomputing a span rebuilds all of its activations, so a stage needs more than one span.
        has_spans = layers // a.pp > b.recompute_layers
        return has_spans and (a.recompute == "none" or b.recompute_layers == 1)
    return (a.recompute, b.recompute) == ("none", "selective")
