"""Megatron's rules, among them those that it does not check."""

from collections.abc import Iterator

from tuner.adapters.context import is_as_present
from tuner.adapters.megatron import batch, reading, stages, switches
from tuner.adapters.megatron.reading import LACKS, megatron_flags
from tuner.errors import InputError
from tuner.knobs import layout as core
from tuner.knobs import switches as on
from tuner.knobs.layout import EP, INTERLEAVE, MBS, MP, PP, SEQUENCE_PARALLEL, Layout
from tuner.knobs.switches import ETP, RECOMPUTE_BLOCK
from tuner.space import rules as common
from tuner.space.rules import Problem, Rule, switch_needs, switched_off
from tuner.spec.schema import Spec


def even_stages(spec: Spec) -> Rule:
    """The rule that chunks hold equal numbers of layers, unless the user's own do not."""
    flags, is_free = megatron_flags(spec), stages.ANY_STAGES in spec.command.features
    takes_any_pp = stages.ANY_PP in spec.command.features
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


_INTERLEAVE_FROM_3 = Rule(
    "interleave-needs-three-stages",
    INTERLEAVE,
    lambda x, p: x.interleave == 1 or x.pp > 2,
    "without overlapped transfers Megatron interleaves only from pp 3, not pp {x.pp}",
    "Allow knobs.interleave 1, or a knobs.pp above 2",
)
_EXPERTS_NEED_SEQUENCE_PARALLEL = Rule(
    "experts-need-sequence-parallel",
    SEQUENCE_PARALLEL,
    lambda x, p: x.mp == 1 or x.sequence_parallel,
    "Megatron-LM refuses experts under mp {x.mp} without sequence parallelism",
    "Allow knobs.sequence_parallel true",
)
_CHECKPOINTS_ARE_EVEN = Rule(
    "checkpoints-are-even",
    core.RECOMPUTE_LAYERS,
    lambda x, p: (
        p.spec.layers // (x.pp * x.interleave) % x.recompute_layers == 0 or x.recompute != "full"
    ),
    "recompute_layers {x.recompute_layers} does not divide a chunk at pp {x.pp}",
    "Allow knobs.recompute_layers 1",
)


def shared(spec: Spec) -> Iterator[Rule]:
    """The rules of every Megatron, for this command's flags and for what its checkout lacks."""
    if spec.model is None:
        raise InputError(
            "the command does not give the model's shape. Add --num-layers and the rest, or "
            "name a preset before it: tune run gpt13b --gpus 32 -- python pretrain_gpt.py"
        )
    stated = megatron_flags(spec).count(switches.ETP)
    is_searched = hasattr(spec.knobs, ETP.name)
    sizes = [int(size) for size in getattr(spec.knobs, ETP.name, None) or ETP.values]

    def fit(x: Layout, p: Problem, etp: int) -> bool:
        size = etp or x.mp if is_searched and x.mp > 1 else stated or x.mp
        return p.gpus % (x.ep * size * x.pp) == 0

    why = "ep {x.ep} does not divide what pp {x.pp} and the experts' share of mp {x.mp} leave"
    fix = "Lower knobs.ep, knobs.mp or knobs.pp, or allow knobs.etp 1"
    yield Rule("experts-fit", EP, lambda x, p: any(fit(x, p, etp) for etp in sizes), why, fix)
    yield Rule("etp-fits", ETP, lambda x, p: fit(x, p, x[ETP]), why, fix)
    yield from (*_on_batches(spec), _CHECKPOINTS_ARE_EVEN, *common.SEQUENCE_RULES)
    if f"{LACKS}sequence-parallel" in spec.command.features:
        yield switched_off(SEQUENCE_PARALLEL, "this Megatron is too old for it")
    if f"{LACKS}recompute-granularity" in spec.command.features:
        yield common.no_selective("this Megatron is too old for it")


def of_own_engine(spec: Spec) -> Iterator[Rule]:
    """The rules of Megatron's own pipeline and optimizer, which DeepSpeed's engine replaces."""
    flags, features = megatron_flags(spec), spec.command.features
    yield even_stages(spec)
    if reading.HAS_SCATTER_GATHER not in features:
        yield switched_off(core.SCATTER_GATHER, "this Megatron has no scatter-gather")
    if not reading.is_current(spec) or flags.has("no-overlap-p2p-communication"):
        yield _INTERLEAVE_FROM_3
    if not flags.has(*reading.FSDP):
        most = int(f"{LACKS}use-distributed-optimizer" not in features)
        why, fix = f"this command has no ZeRO above {most}", "Lower knobs.zero"
        yield Rule("no-fsdp", core.ZERO, lambda x, p: x.zero <= most, why, fix)
    if reading.is_current(spec):
        yield from (*_of_current_flags(spec), *_of_switches(spec))


def _on_batches(spec: Spec) -> Iterator[Rule]:
    """The rules for the batches other than the tuned one: a ramp's, a schedule's, evaluation's."""
    flags = megatron_flags(spec)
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
    gbs, mbs = flags.count("eval-global-batch-size"), flags.count(batch.EVALUATION)
    if gbs or mbs:
        yield Rule(
            "evaluation-divides",
            MBS,
            lambda x, p: (gbs or x.gbs) % (x.dp * (mbs or x.mbs)) == 0,
            "the batch of evaluation is no multiple of dp {x.dp} x its micro-batch",
            "Lower knobs.mbs, or change --eval-global-batch-size or --eval-micro-batch-size",
        )


def _of_current_flags(spec: Spec) -> Iterator[Rule]:
    """The rules that follow from flags which only a current Megatron-LM has."""
    flags = megatron_flags(spec)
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
    elif has_bias and not flags.has(switches.ETP):
        yield switched_off(MP, why)
    if flags.has(*stages.PATTERN) and stages.ANY_STAGES not in spec.command.features:
        yield switched_off(INTERLEAVE, "this hybrid's pattern cannot name virtual stages")
    if spec.model and spec.model.experts > 1:
        yield _EXPERTS_NEED_SEQUENCE_PARALLEL


def _of_switches(spec: Spec) -> Iterator[Rule]:
    """The rules of the switches, from `validate_args`, `TransformerConfig` and the dispatchers."""
    own_block = spec.command.switches.get(RECOMPUTE_BLOCK.name)
    stated = megatron_flags(spec).count(switches.ETP)

    def has_one_node(x: Layout, p: Problem) -> bool:
        return x.mp <= p.gpus_per_node or spec.mp_across_nodes

    def block_fits(x: Layout, p: Problem) -> bool:
        is_part = x[RECOMPUTE_BLOCK] < common.largest_chunk(x, p) and x.recompute_layers == 1
        return is_part or x[RECOMPUTE_BLOCK] == own_block

    def can_overlap(x: Layout, p: Problem) -> bool:
        is_recomputed = spec.model and spec.model.experts > 1 and x[on.RECOMPUTE_MODULES] == "mlp"
        return x[on.DISPATCHER] != "allgather" and not is_recomputed

    yield switch_needs(on.TP_OVERLAP, has_one_node, "mp on one node")
    own = spec.command.switches
    if reading.TP_OVERLAP_IS_WRONG in spec.command.features and on.TP_OVERLAP.name not in own:
        need = "Transformer Engine 2.2: in 2.0 and 2.1 its gradients are wrong (its issue 1616)"
        yield switch_needs(on.TP_OVERLAP, lambda x, p: False, need)
    if spec.precision in ("fp16", "fp32") and on.FUSED_LOSS.name not in (*own, *spec.allow):
        need = "bf16, to which it rounds the logits' gradient"
        yield switch_needs(on.FUSED_LOSS, lambda x, p: False, need)
    yield Rule(
        "flex-needs-ranks",
        on.DISPATCHER,
        lambda x, p: x[on.DISPATCHER] != "flex" or x.ep * (x[ETP] or stated or x.mp) > 1,
        "the flex dispatcher needs experts on more than one rank",
        "Allow knobs.dispatcher alltoall",
    )
    need = "fewer layers than a chunk has, and recompute_layers 1"
    yield switch_needs(RECOMPUTE_BLOCK, block_fits, need)
    need = "an all-to-all dispatcher, and experts that are not recomputed"
    yield switch_needs(on.EP_OVERLAP, can_overlap, need)
