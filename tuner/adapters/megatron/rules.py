"""Megatron's rules, among them those that it does not check."""

from collections.abc import Iterator

from tuner.adapters.context import command_of, flags_of, is_as_present
from tuner.adapters.megatron import batch, stages, switches
from tuner.knobs.layout import (
    EP,
    INTERLEAVE,
    MBS,
    MP,
    PP,
    RECOMPUTE_LAYERS,
    SEQUENCE_PARALLEL,
    Layout,
)
from tuner.knobs.switches import ETP
from tuner.space.rules import SEQUENCE_RULES, Problem, Rule, switched_off
from tuner.spec.schema import Spec


def even_stages(spec: Spec) -> Rule:
    """The rule that chunks hold equal numbers of layers, unless the user's own do not."""
    flags, is_free = flags_of(spec), stages.ANY_STAGES in command_of(spec).features
    takes_any_pp = stages.ANY_PP in command_of(spec).features
    is_uneven = flags.has(*stages.UNEVEN, *stages.PATTERN)
    return Rule(
        "stages-are-even",
        INTERLEAVE,
        lambda x, p: (
            is_free
            or p.spec.layers % (x.pp * x.interleave) == 0
            or (takes_any_pp and p.spec.layers % x.pp != 0)
            or (is_uneven and is_as_present(x, spec, PP, INTERLEAVE))
        ),
        "pp {x.pp} x interleave {x.interleave} does not divide {m.layers} layers, and some "
        "Megatrons then drop layers without a word",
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
_CHECKPOINTS_ARE_EVEN = Rule(
    "checkpoints-are-even",
    RECOMPUTE_LAYERS,
    lambda x, p: (
        p.spec.layers // (x.pp * x.interleave) % x.recompute_layers == 0 or x.recompute != "full"
    ),
    "recompute_layers {x.recompute_layers} does not divide a chunk at pp {x.pp}",
    "Allow knobs.recompute_layers 1",
)


def shared(spec: Spec) -> list[Rule]:
    """The rules of every Megatron, for this command's flags."""
    stated = flags_of(spec).count("expert-tensor-parallel-size")
    is_searched = hasattr(spec.knobs, ETP.name)
    sizes = [int(size) for size in getattr(spec.knobs, ETP.name, None) or ETP.values]

    def fit(x: Layout, p: Problem, etp: int) -> bool:
        size = etp or x.mp if is_searched and x.mp > 1 else stated or x.mp
        return p.gpus % (x.ep * size * x.pp) == 0

    why = "ep {x.ep} does not divide what pp {x.pp} and the experts' share of mp {x.mp} leave"
    fix = "Lower knobs.ep, knobs.mp or knobs.pp, or allow knobs.etp 1"
    experts_fit = (
        Rule("experts-fit", EP, lambda x, p: any(fit(x, p, etp) for etp in sizes), why, fix),
        Rule("etp-fits", ETP, lambda x, p: fit(x, p, x[ETP]), why, fix),
    )
    return [
        *experts_fit[: 1 + is_searched],
        *_on_batches(spec),
        _CHECKPOINTS_ARE_EVEN,
        *SEQUENCE_RULES,
    ]


def _on_batches(spec: Spec) -> Iterator[Rule]:
    """The rules for the batches other than the tuned one: a ramp's, a schedule's, evaluation's."""
    flags = flags_of(spec)
    ramp = [int(n) for n in (flags.value("rampup-batch-size") or "").split()[:2] if n.isdecimal()]
    yield Rule(
        "ramp-divides",
        MBS,
        lambda x, p: all(size % (x.dp * x.mbs) == 0 for size in ramp),
        "--rampup-batch-size is not in multiples of dp {x.dp} x mbs {x.mbs}",
        "Lower knobs.mbs, or change that flag",
    )
    batches = batch.scheduled_batches(flags)

    def schedule_divides(x: Layout, p: Problem) -> bool:
        unit = x.dp * x.mbs * (x.pp if x.interleave > 1 else 1)
        is_theirs = is_as_present(x, spec, MP, PP, MBS, INTERLEAVE)  # they may be past the start
        return x.gbs == batches[-1] and (is_theirs or all(size % unit == 0 for size in batches))

    if batches:
        why = (
            f"each batch of --{batch.SCHEDULE} must be whole rounds of dp {{x.dp}} x mbs "
            "{x.mbs}, and its last must be gbs {x.gbs}"
        )
        fix = "Lower knobs.mbs, or change that flag"
        yield Rule("schedule-divides", INTERLEAVE, schedule_divides, why, fix)
    gbs, mbs = flags.count("eval-global-batch-size"), flags.count("eval-micro-batch-size")
    if gbs or mbs:
        yield Rule(
            "evaluation-divides",
            MBS,
            lambda x, p: (gbs or x.gbs) % (x.dp * (mbs or x.mbs)) == 0,
            "the batch of evaluation is no multiple of dp {x.dp} x its micro-batch",
            "Lower knobs.mbs, or change --eval-global-batch-size or --eval-micro-batch-size",
        )


def of_current_flags(spec: Spec) -> Iterator[Rule]:
    """The rules that follow from flags which only a current Megatron-LM has."""
    flags = flags_of(spec)
    if flags.has("use-torch-fsdp2"):
        yield switched_off(PP, "--use-torch-fsdp2 has no pipeline")
        yield switched_off(EP, "--use-torch-fsdp2 has no expert parallelism")
    if flags.has("hybrid-context-parallel"):
        yield switched_off(PP, "--hybrid-context-parallel has no pipeline")
    if flags.value("ckpt-format") == "torch_dcp":
        yield switched_off(MP, "Megatron refuses --ckpt-format torch_dcp under mp")
    has_bias = flags.has("num-experts") and not flags.has("disable-bias-linear")
    why = "experts with a bias cannot be split"
    if has_bias and hasattr(spec.knobs, ETP.name):
        yield Rule(
            "biased-experts", ETP, lambda x, p: 1 in (x.mp, x[ETP]), why, "Allow knobs.etp 1"
        )
    elif has_bias and not flags.has("expert-tensor-parallel-size"):
        yield switched_off(MP, why)
    if flags.has(*stages.PATTERN) and stages.ANY_STAGES not in command_of(spec).features:
        yield switched_off(INTERLEAVE, "this hybrid's pattern cannot name virtual stages")
    yield from switches.rules(spec)
