"""The rules that make a layout valid, each with a name, a reason and a fix."""

from collections.abc import Callable
from dataclasses import dataclass

from tuner.space.layout import Layout
from tuner.spec.schema import Spec


@dataclass(frozen=True)
class Problem:
    spec: Spec
    gpus: int
    gpus_per_node: int
    rules: tuple["Rule", ...]  # the trainer's, with those below


@dataclass(frozen=True)
class Rule:
    name: str
    knob: str  # the last field of `Layout` that it reads
    holds: Callable[[Layout, Problem], bool]
    reason: str  # a format string over the layout x, the problem p and the model m
    fix: str

    def explain(self, layout: Layout, problem: Problem) -> str:
        reason = self.reason.format(x=layout, p=problem, m=problem.spec.model)
        return f"{self.name}: {reason}. {self.fix}."


def largest_chunk(layout: Layout, problem: Problem) -> int:
    return -(-problem.spec.layers // (layout.pp * layout.interleave))


def switched_off(knob: str, why: str) -> Rule:
    """For a knob that a trainer does not honour."""
    off = getattr(Layout(), knob)
    return Rule(
        f"no-{knob.replace('_', '-')}",
        knob,
        lambda x, p: getattr(x.effective(), knob) == off,
        why,
        f"Allow knobs.{knob} {str(off).lower()}",
    )


def _sequence_splits(x: Layout, p: Problem) -> bool:
    parts = (2 * x.cp if x.cp > 1 else 1) * (x.mp if x.sequence_parallel else 1)
    return not p.spec.model or p.spec.model.seq % parts == 0


# For the trainers that have these knobs.
SEQUENCE_RULES = (
    Rule(
        "sequence-splits",
        "sequence_parallel",
        _sequence_splits,
        "a sequence of {m.seq} cannot be split over mp {x.mp} and cp {x.cp}",
        "Change knobs.mp or knobs.cp",
    ),
    Rule(
        "one-way-to-split-activations",
        "sequence_parallel",
        lambda x, p: not (x.effective().partition_activations and x.sequence_parallel),
        "sequence parallelism has split the checkpoints already",
        "Allow knobs.partition_activations false",
    ),
)
ONE_WAY_TO_SPLIT_TRANSFERS = Rule(
    "one-way-to-split-transfers",
    "sequence_parallel",
    lambda x, p: not (x.effective().scatter_gather and x.sequence_parallel),
    "sequence parallelism has split what stages send already",
    "Allow knobs.scatter_gather false",
)

COMMON_RULES = (
    Rule(
        "mp-divides-gpus",
        "mp",
        lambda x, p: p.gpus % x.mp == 0,
        "mp {x.mp} does not divide {p.gpus} GPUs",
        "Change knobs.mp or --gpus",
    ),
    Rule(
        "mp-divides-heads",
        "mp",
        lambda x, p: not p.spec.model or p.spec.model.heads % x.mp == 0,
        "an mp rank holds whole heads, and mp {x.mp} does not divide {m.heads}",
        "Choose a knobs.mp that divides model.heads",
    ),
    Rule(
        "mp-divides-kv-heads",
        "mp",
        lambda x, p: not p.spec.model or (p.spec.model.kv_heads or x.mp) % x.mp == 0,
        "an mp rank holds whole KV heads, and mp {x.mp} does not divide {m.kv_heads}",
        "Choose a knobs.mp that divides model.kv_heads",
    ),
    Rule(
        "mp-divides-ffn",
        "mp",
        lambda x, p: not p.spec.model or p.spec.model.ffn_size % x.mp == 0,
        "mp ranks share the MLP equally, and mp {x.mp} does not divide its {m.ffn_size} units",
        "Choose a knobs.mp that divides model.ffn",
    ),
    Rule(
        "mp-inside-node",
        "mp",
        lambda x, p: p.spec.mp_across_nodes or p.gpus % x.mp != 0 or p.gpus_per_node % x.mp == 0,
        "mp {x.mp} would cross nodes of {p.gpus_per_node} GPUs, where its traffic is slow",
        "Lower knobs.mp, or set mp_across_nodes: true",
    ),
    Rule(
        "pp-divides-gpus",
        "pp",
        lambda x, p: p.gpus % (x.mp * x.pp) == 0,
        "mp {x.mp} x pp {x.pp} does not divide {p.gpus} GPUs",
        "Change knobs.pp, knobs.mp or --gpus",
    ),
    Rule(
        "stage-has-a-layer",
        "pp",
        lambda x, p: x.pp <= p.spec.layers,
        "pp {x.pp} is more stages than the {p.spec.layers} layers",
        "Lower knobs.pp",
    ),
    Rule(
        "cp-divides-gpus",
        "cp",
        lambda x, p: p.gpus % (x.mp * x.pp * x.cp) == 0,
        "mp {x.mp} x pp {x.pp} x cp {x.cp} does not divide {p.gpus} GPUs",
        "Change knobs.cp or --gpus",
    ),
    Rule(
        "uses-every-gpu",
        "dp",
        lambda x, p: x.dp * x.mp * x.pp * x.cp == p.gpus,
        "dp {x.dp} x mp {x.mp} x pp {x.pp} x cp {x.cp} is not {p.gpus} GPUs",
        "Free one of knobs.dp, knobs.mp and knobs.pp, or change --gpus",
    ),
    Rule(
        "ep-divides-experts",
        "ep",
        lambda x, p: not p.spec.model or p.spec.model.experts % x.ep == 0,
        "an ep rank holds whole experts, and ep {x.ep} does not divide {m.experts}",
        "Choose a knobs.ep that divides model.experts",
    ),
    Rule(
        "batch-divides",
        "mbs",
        lambda x, p: x.gbs % (x.dp * x.mbs) == 0,
        "gbs {x.gbs} is not a multiple of dp {x.dp} x mbs {x.mbs}",
        "Change gbs, or allow another knobs.mbs or knobs.dp",
    ),
    Rule(
        "interleave-needs-pipeline",
        "interleave",
        lambda x, p: x.interleave == 1 or x.pp > 1,
        "interleave {x.interleave} has no stages to alternate between at pp 1",
        "Allow knobs.interleave 1, or a knobs.pp above 1",
    ),
    Rule(
        "chunk-has-a-layer",
        "interleave",
        lambda x, p: x.pp * x.interleave <= p.spec.layers,
        "pp {x.pp} x interleave {x.interleave} is more chunks than the {p.spec.layers} layers",
        "Lower knobs.interleave or knobs.pp",
    ),
    Rule(
        "interleave-needs-full-rounds",
        "interleave",
        lambda x, p: x.interleave == 1 or x.micro_batches % x.pp == 0,
        "interleaving needs a multiple of pp {x.pp} micro-batches, not {x.micro_batches}",
        "Allow knobs.interleave 1, or make gbs a multiple of dp x mbs x pp",
    ),
    Rule(
        "checkpoint-inside-chunk",
        "recompute_layers",
        lambda x, p: x.recompute != "full" or x.recompute_layers <= largest_chunk(x, p),
        "recompute_layers {x.recompute_layers} is more than any chunk has at pp {x.pp} "
        "and interleave {x.interleave}",
        "Lower knobs.recompute_layers",
    ),
)
