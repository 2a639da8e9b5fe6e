"""torchtitan's rules."""

from tuner.adapters.torchtitan.reading import COUNTS_TOKENS
from tuner.knobs.layout import CP, DP, INTERLEAVE, MBS, ZERO, Layout
from tuner.knobs.switches import COMPILE, FP8, RECOMPUTE_EVERY, SCHEDULE, TP_OVERLAP
from tuner.space.rules import HSDP_NEEDS_NODES, Problem, Rule, switch_needs


def _keeps_precision(x: Layout, p: Problem) -> bool:
    """False if the layout drops FSDP that the command had, so that 0.2 would train in fp32."""
    present = p.spec.command.present
    was_sharded = present is None or present.mp * present.pp < p.gpus
    is_sharded = x.dp * x.cp > 1 or x.mp * x.pp == 1
    is_exempt = p.spec.precision == "fp32" or COUNTS_TOKENS in p.spec.command.features
    return is_sharded or is_exempt or not was_sharded


def _shards(x: Layout, p: Problem) -> int:
    """The number of dp ranks over which FSDP shards one replica."""
    return max(1, x.dp // p.spec.command.sizes["replicas"]) if x.zero else 1


RULES = (
    Rule(
        "mixed-precision-needs-fsdp",
        DP,
        _keeps_precision,
        "with dp 1, torchtitan 0.2 would train mp {x.mp} x pp {x.pp} in fp32",
        "Lower knobs.mp or knobs.pp",
    ),
    Rule(
        "sequence-splits",
        CP,
        lambda x, p: p.spec.command.sizes["seq"] % (2 * x.mp * x.cp) == 0,
        "the sequence cannot be split over mp {x.mp} and cp {x.cp}",
        "Change knobs.mp",
    ),
    Rule(
        "experts-fit",
        ZERO,
        lambda x, p: x.ep == 1 or (_shards(x, p) * x.cp * x.mp) % x.ep == 0,
        "ep {x.ep} does not divide the ranks that shard the model at mp {x.mp} and pp {x.pp}",
        "Lower knobs.ep or knobs.pp",
    ),
    Rule(
        "pipeline-fills",
        MBS,
        lambda x, p: x.micro_batches >= x.pp,
        "torch's schedules need pp {x.pp} micro-batches or more, not {x.micro_batches}",
        "Lower knobs.mbs or knobs.pp",
    ),
    Rule(
        "two-chunks-at-most",
        INTERLEAVE,
        lambda x, p: x.interleave <= 2,
        "torchtitan's interleaved schedule has two chunks on a rank",
        "Allow knobs.interleave 1 or 2",
    ),
    Rule(
        "fsdp-or-plain-ddp",
        ZERO,
        lambda x, p: (
            x.dp == 1
            or (x.zero == 0 and x.mp * x.pp * x.cp == 1)
            or (x.zero >= 2 and x.dp % p.spec.command.sizes["replicas"] == 0)
        ),
        "torchtitan shards as ZeRO 2 or 3 within the command's replicas, and has ZeRO 0 only "
        "without mp and pp",
        "Allow knobs.zero 2 or 3",
    ),
    switch_needs(TP_OVERLAP, lambda x, p: x[COMPILE], "compile"),
    switch_needs(
        RECOMPUTE_EVERY, lambda x, p: x.recompute == "selective", "selective recomputation"
    ),
    switch_needs(SCHEDULE, lambda x, p: not x[COMPILE], "a model that is not compiled"),
    HSDP_NEEDS_NODES,
    switch_needs(
        FP8,
        lambda x, p: COUNTS_TOKENS not in p.spec.command.features,
        "torchtitan 0.2; later releases set it in the config function",
    ),
)
