"""Megatron's rules, among them those that it does not check."""

from tuner.knobs.layout import EP, INTERLEAVE, MBS, PP, RECOMPUTE_LAYERS, SEQUENCE_PARALLEL, Layout
from tuner.space.rules import SEQUENCE_RULES, Problem, Rule
from tuner.trainers.context import flags_of, is_as_present
from tuner.trainers.megatron.reading import UNEVEN


def _is_users_own_split(x: Layout, p: Problem) -> bool:
    """True if the layout keeps the uneven stages that the user's command sets."""
    return is_as_present(x, p.spec, PP, INTERLEAVE) and flags_of(p.spec).has(*UNEVEN)


def _experts_fit(x: Layout, p: Problem) -> bool:
    """True if ep x the experts' tensor parallelism x pp divides the GPUs."""
    expert_mp = flags_of(p.spec).count("expert-tensor-parallel-size") or x.mp
    return p.gpus % (x.ep * expert_mp * x.pp) == 0


def _ramp_divides(x: Layout, p: Problem) -> bool:
    """True if the batch ramp-up's start and increment are multiples of dp x mbs."""
    start_and_step = (flags_of(p.spec).value("rampup-batch-size") or "").split()[:2]
    return all(int(size) % (x.dp * x.mbs) == 0 for size in start_and_step if size.isdecimal())


EVEN_STAGES = Rule(
    "stages-are-even",
    INTERLEAVE,
    lambda x, p: p.spec.layers % (x.pp * x.interleave) == 0 or _is_users_own_split(x, p),
    "pp {x.pp} x interleave {x.interleave} does not divide {m.layers} layers, and some Megatrons "
    "then drop layers without a word",
    "Change knobs.pp or knobs.interleave",
)
INTERLEAVE_FROM_3 = Rule(
    "interleave-needs-three-stages",
    INTERLEAVE,
    lambda x, p: x.interleave == 1 or x.pp > 2,
    "without overlapped transfers Megatron interleaves only from pp 3, not pp {x.pp}",
    "Allow knobs.interleave 1, or a knobs.pp above 2",
)
EXPERTS_NEED_SEQUENCE_PARALLEL = Rule(
    "experts-need-sequence-parallel",
    SEQUENCE_PARALLEL,
    lambda x, p: x.mp == 1 or x.sequence_parallel,
    "Megatron-LM refuses experts under mp {x.mp} without sequence parallelism",
    "Allow knobs.sequence_parallel true",
)
SHARED = (
    Rule(
        "experts-fit",
        EP,
        _experts_fit,
        "ep {x.ep} does not divide what mp {x.mp} x pp {x.pp} leaves",
        "Lower knobs.ep, knobs.mp or knobs.pp",
    ),
    Rule(
        "ramp-divides",
        MBS,
        _ramp_divides,
        "--rampup-batch-size is not in multiples of dp {x.dp} x mbs {x.mbs}",
        "Lower knobs.mbs, or change that flag",
    ),
    Rule(
        "checkpoints-are-even",
        RECOMPUTE_LAYERS,
        lambda x, p: (
            p.spec.layers // (x.pp * x.interleave) % x.recompute_layers == 0
            or x.recompute != "full"
        ),
        "recompute_layers {x.recompute_layers} does not divide a chunk at pp {x.pp}",
        "Allow knobs.recompute_layers 1",
    ),
    *SEQUENCE_RULES,
)
