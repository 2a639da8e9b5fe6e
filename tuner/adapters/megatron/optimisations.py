"""The user's optimisations, and the layouts in which Megatron takes each.

The conditions are those of `validate_args`, `TransformerConfig` and the token dispatchers.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import prod

from tuner.command.flags import Flags
from tuner.knobs.layout import Layout

EP_OVERLAP = "overlap-moe-expert-parallel-comm"
_HIERARCHY, _INSTANCES = (
    "hierarchical-context-parallel-sizes",
    "num-distributed-optimizer-instances",
)


@dataclass(frozen=True)
class Optimisation:
    """Flags that go together: the first turns it on, and all are dropped where it is not valid."""

    flags: tuple[str, ...]
    is_valid: Callable[[Layout, Flags], bool]
    instead: Mapping[str, str] = field(default_factory=dict)


def expert_mp(x: Layout, flags: Flags) -> int:
    """The experts' tensor parallelism, which follows mp unless a flag sets it."""
    return flags.count("expert-tensor-parallel-size") or x.mp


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
    instances, ranks = flags.count(_INSTANCES) or 1, x.dp * x.cp
    expert_ranks = (
        ranks * x.mp // (x.ep * expert_mp(x, flags)) if flags.has("num-experts") else ranks
    )
    return ranks % instances == expert_ranks % instances == 0


def _dispatcher_holds(x: Layout, flags: Flags) -> bool:
    return flags.value("moe-token-dispatcher-type") != "flex" or x.ep * expert_mp(x, flags) > 1


_GRAPH_FLAGS = ("cuda-graph-*", "*-cuda-graph")
_OPTIMISATIONS = (
    Optimisation(
        (EP_OVERLAP, "delay-wgrad-compute", "ep-overlap-*"),
        lambda x, _: x.ep > 1 and (x.pp == 1 or x.interleave > 1) and x.recompute != "full",
    ),
    *(
        Optimisation((first, *_GRAPH_FLAGS), _graphs_hold)
        for first in ("cuda-graph-impl", "enable-cuda-graph", "external-cuda-graph")
    ),
    Optimisation((_HIERARCHY, "cp-comm-type"), _hierarchy_fits),
    Optimisation(("cpu-offloading*",), lambda x, _: x.pp == 1 and x.recompute == "none"),
    Optimisation(("moe-layer-recompute",), lambda x, _: x.recompute != "full"),
    Optimisation((_INSTANCES,), _instances_divide),
    Optimisation(("overlap-p2p-communication-warmup-flush",), lambda x, _: x.interleave > 1),
    Optimisation(("overlap-param-gather-with-optimizer-step",), lambda x, _: x.interleave > 1),
    Optimisation(
        ("moe-token-dispatcher-type", "moe-flex-*", "moe-*deepep*", "moe-*hybridep*"),
        _dispatcher_holds,
        instead={"moe-token-dispatcher-type": "alltoall"},
    ),
)


def without_invalid(flags: Flags, layout: Layout) -> Flags:
    """The flags without each optimisation that Megatron would refuse in this layout."""
    for each in _OPTIMISATIONS:
        if flags.has(each.flags[0]) and not each.is_valid(layout, flags):
            flags = flags.without(*each.flags).setting(each.instead.items())
    return flags
