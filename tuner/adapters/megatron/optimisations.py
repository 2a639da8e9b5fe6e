"""The user's optimisations, and the layouts in which Megatron takes each.

The conditions are those of `validate_args`, `TransformerConfig` and the token dispatchers.
"""

from collections.abc import Callable
from math import prod

from tuner.adapters.megatron.switches import (
    DISPATCHER,
    EP_OVERLAP,
    ETP,
    INSTANCES,
    OF_EP_OVERLAP,
    OF_FLEX,
)
from tuner.command.flags import Flags
from tuner.knobs import switches as on
from tuner.knobs.layout import Layout

_HIERARCHY = "hierarchical-context-parallel-sizes"


def _expert_ranks(x: Layout, flags: Flags) -> int:
    """The ranks that hold one copy of the experts. Their mp is the model's, unless it is set."""
    return x.ep * (flags.count(ETP) or x.mp)


def _graphs_hold(x: Layout, flags: Flags) -> bool:
    """Graphs of layers take no full recomputation, nor a recomputed attention with dropout."""
    if flags.value("cuda-graph-impl") == "none" or x.recompute == "none":
        return True
    scope = (flags.value("cuda-graph-modules", "cuda-graph-scope") or "full").split()
    if x.recompute == "full":
        return "full_iteration" in (*scope, flags.value("cuda-graph-impl"))
    has_dropout = (flags.value("attention-dropout") or "0.1").strip("0.") != ""
    is_recomputed = "core_attn" in (flags.value("recompute-modules") or "core_attn")
    return not (has_dropout and is_recomputed and {"attn", "full", "full_iteration"} & {*scope})


def _hierarchy_fits(x: Layout, flags: Flags) -> bool:
    sizes = (flags.value(_HIERARCHY) or "").split()
    return x.cp == prod(int(size) for size in sizes if size.isdecimal())


def _instances_divide(x: Layout, flags: Flags) -> bool:
    """The optimizer's shard groups must divide both dp x cp and the experts' own dp."""
    instances, ranks = flags.count(INSTANCES) or 1, x.dp * x.cp
    expert_dp = ranks * x.mp // _expert_ranks(x, flags) if flags.has("num-experts") else ranks
    return ranks % instances == expert_dp % instances == 0


# Flags that go together: the first turns it on, and all are dropped where it is not valid.
_IS_VALID: dict[tuple[str, ...], Callable[[Layout, Flags], bool]] = {
    (EP_OVERLAP, *OF_EP_OVERLAP): lambda x, _: on.EP_OVERLAP.has_effect(x),
    ("cuda-graph-impl", "cuda-graph-*", "*-cuda-graph"): _graphs_hold,
    ("e*-cuda-graph", "cuda-graph-*", "*-cuda-graph"): _graphs_hold,  # enable- or external-
    (_HIERARCHY, "cp-comm-type"): _hierarchy_fits,
    ("cpu-offloading*",): lambda x, _: x.pp == 1 and x.recompute == "none",
    ("moe-layer-recompute",): lambda x, _: x.recompute != "full",
    (INSTANCES,): _instances_divide,
    ("overlap-p2p-communication-warmup-flush",): lambda x, _: x.interleave > 1,
    ("overlap-param-gather-with-optimizer-step",): lambda x, _: x.interleave > 1,
}


def without_invalid(flags: Flags, layout: Layout) -> Flags:
    """The flags without each optimisation that Megatron would refuse in this layout."""
    for names, is_valid in _IS_VALID.items():
        if flags.has(names[0]) and not is_valid(layout, flags):
            flags = flags.without(*names)
    if flags.value(DISPATCHER) == "flex" and _expert_ranks(layout, flags) == 1:
        return flags.without(*OF_FLEX).setting([(DISPATCHER, "alltoall")])
    return flags
