"""The rules that make a layout valid, each with a name, a reason and a fix."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from tuner.knobs.knob import Knob, users_knob
from tuner.knobs.layout import (
    CORE,
    CP,
    DP,
    EP,
    INTERLEAVE,
    MBS,
    MP,
    PP,
    RECOMPUTE,
    RECOMPUTE_LAYERS,
    SEQUENCE_PARALLEL,
    Layout,
)
from tuner.knobs.switches import HSDP
from tuner.spec.schema import Spec
from tuner.spec.units import counted


@dataclass(frozen=True)
class Problem:
    """A search problem: all that decides which layouts are valid."""

    spec: Spec
    gpus: int
    gpus_per_node: int
    rules: tuple["Rule", ...]  # the trainer's rules and COMMON_RULES
    trainers_knobs: tuple[Knob, ...] = ()  # the trainer's own knobs that the spec searches
    unbound: tuple[Knob, ...] = ()  # the core knobs that the trainer cannot set

    @cached_property
    def own_knobs(self) -> tuple[Knob, ...]:
        """The knobs beside the core ones: the user's, then the trainer's."""
        users = (users_knob(name, values) for name, values in self.spec.own_knobs.items())
        return (*users, *self.trainers_knobs)

    @cached_property
    def chunks_without_a_layer(self) -> int:
        """The pipeline chunks that may hold only the embedding or the loss, as the user's do."""
        return self.spec.command.sizes.get("end_chunks", 0)

    @cached_property
    def knobs(self) -> tuple[Knob, ...]:
        """Every knob, in the order of enumeration."""
        return (*self.own_knobs[: len(self.spec.own_knobs)], *CORE, *self.trainers_knobs)

    @property
    def devices(self) -> str:
        """The count of GPUs with its noun, for messages."""
        return counted(self.gpus, "GPU")


@dataclass(frozen=True)
class Rule:
    """A condition that every valid layout meets."""

    name: str
    knob: Knob  # the last knob that it reads, in the order of enumeration
    holds: Callable[[Layout, Problem], bool]
    reason: str  # a format string over the layout x, the problem p and the model m
    fix: str

    def explain(self, layout: Layout, problem: Problem) -> str:
        """The message for a layout that breaks this rule: its name, the reason and the fix."""
        reason = self.reason.format(x=layout, p=problem, m=problem.spec.model)
        return f"{self.name}: {reason}. {self.fix}."


def largest_chunk(layout: Layout, problem: Problem) -> int:
    """The most layers in any of the pipeline's model chunks."""
    return -(-problem.spec.layers // (layout.pp * layout.interleave))


def switched_off(knob: Knob, why: str) -> Rule:
    """The rule that a knob stays at its default."""
    return Rule(
        f"no-{knob.name.replace('_', '-')}",
        knob,
        lambda x, p: x[knob] == knob.default or not knob.has_effect(x),
        why,
        f"Allow knobs.{knob.name} {str(knob.default).lower()}",
    )


def switch_needs(knob: Knob, holds: Callable[[Layout, Problem], object], what: str) -> Rule:
    """The rule that a switch is off unless `holds`. `what` names that need."""
    return Rule(
        f"{knob.name.replace('_', '-')}-is-possible",
        knob,
        lambda x, p: x[knob] == knob.default or bool(holds(x, p)),
        f"{knob.name} needs {what}",
        f"Allow knobs.{knob.name} {str(knob.default).lower()}",
    )


def shards_on_a_node(layout: Layout, gpus_per_node: int) -> int:
    """The ranks of dp x cp that share a node, over which HSDP shards."""
    return min(max(gpus_per_node // layout.mp, layout.cp), layout.dp * layout.cp)


def _has_nodes_to_replicate(x: Layout, p: Problem) -> bool:
    shards = shards_on_a_node(x, p.gpus_per_node)
    is_even = x.dp * x.cp % shards == shards % x.cp == shards * x.mp % x.ep == 0
    return is_even and x.cp < shards < x.dp * x.cp


HSDP_NEEDS_NODES = switch_needs(HSDP, _has_nodes_to_replicate, "dp both inside and across nodes")


def no_selective(why: str, name: str = "no-selective") -> Rule:
    """The rule for a trainer that recomputes whole layers or nothing."""
    fix = "Allow knobs.recompute none or full"
    return Rule(name, RECOMPUTE, lambda x, p: x.recompute != "selective", why, fix)


def _sequence_splits(x: Layout, p: Problem) -> bool:
    """True if the sequence divides among cp ranks (two chunks each) and sequence parallelism."""
    parts = (2 * x.cp if x.cp > 1 else 1) * (x.mp if x.sequence_parallel else 1)
    return not p.spec.model or p.spec.model.seq % parts == 0


# Rules for the trainers that have sequence and context parallelism.
SEQUENCE_RULES = (
    Rule(
        "sequence-splits",
        SEQUENCE_PARALLEL,
        _sequence_splits,
        "a sequence of {m.seq} cannot be split over mp {x.mp} and cp {x.cp}",
        "Change knobs.mp or knobs.cp",
    ),
    Rule(
        "one-way-to-split-activations",
        SEQUENCE_PARALLEL,
        lambda x, p: not (x.effective().partition_activations and x.sequence_parallel),
        "sequence parallelism has split the checkpoints already",
        "Allow knobs.partition_activations false",
    ),
)
ONE_WAY_TO_SPLIT_TRANSFERS = Rule(
    "one-way-to-split-transfers",
    SEQUENCE_PARALLEL,
    lambda x, p: not (x.effective().scatter_gather and x.sequence_parallel),
    "sequence parallelism has split what stages send already",
    "Allow knobs.scatter_gather false",
)

COMMON_RULES = (
    Rule(
        "mp-divides-gpus",
        MP,
        lambda x, p: p.gpus % x.mp == 0,
        "mp {x.mp} does not divide {p.devices}",
        "Change knobs.mp or --gpus",
    ),
    Rule(
        "mp-divides-heads",
        MP,
        lambda x, p: not p.spec.model or p.spec.model.heads % x.mp == 0,
        "an mp rank holds whole heads, and mp {x.mp} does not divide {m.heads}",
        "Choose a knobs.mp that divides model.heads",
    ),
    Rule(
        "mp-divides-kv-heads",
        MP,
        lambda x, p: not p.spec.model or (p.spec.model.kv_heads or x.mp) % x.mp == 0,
        "an mp rank holds whole KV heads, and mp {x.mp} does not divide {m.kv_heads}",
        "Choose a knobs.mp that divides model.kv_heads",
    ),
    Rule(
        "mp-divides-ffn",
        MP,
        lambda x, p: not p.spec.model or p.spec.model.ffn_size % x.mp == 0,
        "mp ranks share the MLP equally, and mp {x.mp} does not divide its {m.ffn_size} units",
        "Choose a knobs.mp that divides model.ffn",
    ),
    Rule(
        "mp-inside-node",
        MP,
        lambda x, p: p.spec.mp_across_nodes or p.gpus % x.mp != 0 or p.gpus_per_node % x.mp == 0,
        "mp {x.mp} would cross {p.gpus_per_node}-GPU nodes, where its traffic is slow",
        "Lower knobs.mp, or set mp_across_nodes: true",
    ),
    Rule(
        "pp-divides-gpus",
        PP,
        lambda x, p: p.gpus % (x.mp * x.pp) == 0,
        "mp {x.mp} x pp {x.pp} does not divide {p.devices}",
        "Change knobs.pp, knobs.mp or --gpus",
    ),
    Rule(
        "stage-has-a-layer",
        PP,
        lambda x, p: x.pp <= p.spec.layers,
        "pp {x.pp} is more stages than the {p.spec.layers} layers",
        "Lower knobs.pp",
    ),
    Rule(
        "cp-divides-gpus",
        CP,
        lambda x, p: p.gpus % (x.mp * x.pp * x.cp) == 0,
        "mp {x.mp} x pp {x.pp} x cp {x.cp} does not divide {p.devices}",
        "Change knobs.cp or --gpus",
    ),
    Rule(
        "uses-every-gpu",
        DP,
        lambda x, p: x.dp * x.mp * x.pp * x.cp == p.gpus,
        "dp {x.dp} x mp {x.mp} x pp {x.pp} x cp {x.cp} is not {p.devices}",
        "Free one of knobs.dp, knobs.mp and knobs.pp, or change --gpus",
    ),
    Rule(
        "ep-divides-experts",
        EP,
        lambda x, p: not p.spec.model or p.spec.model.experts % x.ep == 0,
        "an ep rank holds whole experts, and ep {x.ep} does not divide {m.experts}",
        "Choose a knobs.ep that divides model.experts",
    ),
    Rule(
        "batch-divides",
        MBS,
        lambda x, p: x.gbs % (x.dp * x.mbs) == 0,
        "gbs {x.gbs} is not a multiple of dp {x.dp} x mbs {x.mbs}",
        "Change gbs, or allow another knobs.mbs or knobs.dp",
    ),
    Rule(
        "interleave-needs-pipeline",
        INTERLEAVE,
        lambda x, p: x.interleave == 1 or x.pp > 1,
        "interleave {x.interleave} has no stages to alternate between at pp 1",
        "Allow knobs.interleave 1, or a knobs.pp above 1",
    ),
    Rule(
        "chunk-has-a-layer",
        INTERLEAVE,
        lambda x, p: x.pp * x.interleave <= p.spec.layers + p.chunks_without_a_layer,
        "pp {x.pp} x interleave {x.interleave} is more chunks than the {p.spec.layers} layers",
        "Lower knobs.interleave or knobs.pp",
    ),
    Rule(
        "interleave-needs-full-rounds",
        INTERLEAVE,
        lambda x, p: x.interleave == 1 or x.micro_batches % x.pp == 0,
        "interleaving needs a multiple of pp {x.pp} micro-batches, not {x.micro_batches}",
        "Allow knobs.interleave 1, or make gbs a multiple of dp x mbs x pp",
    ),
    Rule(
        "checkpoint-inside-chunk",
        RECOMPUTE_LAYERS,
        lambda x, p: x.recompute != "full" or x.recompute_layers <= largest_chunk(x, p),
        "recompute_layers {x.recompute_layers} is more than any chunk has at pp {x.pp} "
        "and interleave {x.interleave}",
        "Lower knobs.recompute_layers",
    ),
)
