"""The knobs as torchtitan's flags, and which switches a release has."""

from collections.abc import Callable, Sequence
from math import prod

from tuner.adapters.bindings import Binding, Changes, Settings
from tuner.adapters.context import LaunchContext, is_as_present
from tuner.adapters.torchtitan.reading import COUNTS_TOKENS, MODE, has_budget, seq_of, size_of
from tuner.command.flags import Flags
from tuner.errors import InputError
from tuner.knobs import layout as core
from tuner.knobs.knob import Knob, Value
from tuner.knobs.switches import COMPILE, FP8, HSDP, RECOMPUTE_EVERY, SCHEDULE, TP_OVERLAP
from tuner.space.rules import shards_on_a_node
from tuner.spec.schema import Spec

REPLICAS, _SHARDS = (f"parallelism.data_parallel_{kind}_degree" for kind in ("replicate", "shard"))
_TP, _PP, _CP, _EP = (
    f"parallelism.{kind}_parallel_degree" for kind in ("tensor", "pipeline", "context", "expert")
)
_RESHARDING = "parallelism.fsdp_reshard_after_forward"
_SPLIT, _NO_SPLIT = (f"parallelism.{no}enable-sequence-parallel" for no in ("", "no-"))
_EVERY, _CONVERTERS = "activation_checkpoint.selective_ac_option", "model.converters"
_SCHEDULE = "parallelism.pipeline_parallel_schedule"
_SCHEDULES = {
    "1f1b": "Interleaved1F1B",
    "zero_bubble": "InterleavedZeroBubble",
    "zbv": "ZBVZeroBubble",
    "dualpipe_v": "DualPipeV",
}


def _read_dp(settings: Settings) -> int:
    return max(1, settings.ranks // prod(size_of(settings, name) for name in (_TP, _PP, _CP)))


def _read_zero(settings: Settings) -> int:
    """The ZeRO stage that FSDP amounts to: 3 if it reshards, else 2; 0 for DDP."""
    resharding = settings.flags.value(_RESHARDING) or "default"
    reshards = resharding == "always" or (resharding == "default" and size_of(settings, _PP) == 1)
    return 0 if size_of(settings, REPLICAS) >= _read_dp(settings) > 1 else 3 if reshards else 2


def _write_sharding(flags: Flags, context: LaunchContext) -> Changes:
    x = context.layout
    replicas = context.command.sizes["replicas"] if x.zero and x.dp > 1 else x.dp
    resharding = "never" if x.zero == 2 else "always" if x.pp > 1 else "default"
    return {REPLICAS: replicas, _SHARDS: x.dp // replicas, _RESHARDING: resharding}


def _write_hsdp(flags: Flags, context: LaunchContext) -> Changes:
    x = context.layout
    shards = shards_on_a_node(x, context.job.hardware.gpus_per_node) // x.cp
    return {REPLICAS: x.dp // shards, _SHARDS: shards}


def _read_interleave(settings: Settings) -> int:
    has_one_chunk = (settings.flags.value(_SCHEDULE) or "1F1B").lower() in ("1f1b", "gpipe")
    return 1 if has_one_chunk or size_of(settings, _PP) == 1 else 2


def _write_interleave(flags: Flags, context: LaunchContext) -> Changes:
    if context.keeps(core.PP, core.INTERLEAVE):
        return {}
    schedule = "1F1B" if context.layout.interleave == 1 else _SCHEDULES[context.layout[SCHEDULE]]
    return {_SCHEDULE: schedule, "parallelism.pipeline_parallel_layers_per_stage": "None"}


def _read_schedule(settings: Settings) -> str | None:
    stated = (settings.flags.value(_SCHEDULE) or "").lower()
    return next((value for value, name in _SCHEDULES.items() if name.lower() == stated), None)


def _write_ep(flags: Flags, context: LaunchContext) -> Changes:
    """The ep of a config that could not be read stays, unless the layout spreads the experts."""
    ep, is_known = context.layout.ep, context.command.present is not None or flags.has(_EP)
    return {_EP: ep} if ep > 1 or (is_known and not context.keeps(core.EP)) else {}


def _read_sequence_parallel(settings: Settings) -> bool:
    flags = settings.flags
    return (flags.is_on(_SPLIT) or not flags.has(_SPLIT)) and not flags.has(_NO_SPLIT)


def _write_sequence_parallel(flags: Flags, context: LaunchContext) -> Changes:
    """0.2 has no flag for it, and always splits the sequence."""
    x, present = context.layout, context.command.present
    is_on = present.sequence_parallel if present else not flags.has(_NO_SPLIT)
    if COUNTS_TOKENS in context.command.features and x.mp > 1 and x.sequence_parallel != is_on:
        return {_SPLIT: x.sequence_parallel, _NO_SPLIT: is_on}
    return {}


def _read_recompute(settings: Settings) -> str:
    mode = settings.flags.value(MODE) or ""
    return mode if mode in ("none", "full") else "selective"


def _write_recompute(flags: Flags, context: LaunchContext) -> Changes:
    """Releases after 0.2 have a word for it in place of a flag, which `arguments` adds."""
    stays = COUNTS_TOKENS in context.command.features or context.keeps(core.RECOMPUTE)
    return {} if stays else {MODE: context.layout.recompute}


def _read_every(settings: Settings) -> int:
    """0.2's selective recomputation is by operation, or else of every Nth layer."""
    is_selective = (settings.flags.value(MODE) or "selective") == "selective"
    option = settings.flags.value(_EVERY) or "2"
    is_by_layer = is_selective and COUNTS_TOKENS not in settings.features and option.isdecimal()
    return int(option[:9]) if is_by_layer else 0


def _write_every(flags: Flags, context: LaunchContext) -> Changes:
    x, is_offered = context.layout, RECOMPUTE_EVERY.name in context.command.offered
    return {_EVERY: x[RECOMPUTE_EVERY] or "op"} if x.recompute == "selective" and is_offered else {}


def _read_batch(settings: Settings) -> tuple[int, int]:
    """Reads mbs and gbs, both in sequences."""
    dp, has_stages = _read_dp(settings), size_of(settings, _PP) > 1
    if COUNTS_TOKENS not in settings.features:
        local = size_of(settings, "training.local_batch_size", 8)
        stage_mbs = size_of(settings, "parallelism.pipeline_parallel_microbatch_size")
        gbs = size_of(settings, "training.global_batch_size", local * dp)
        return stage_mbs if has_stages else local, gbs
    seq = seq_of(settings)
    tokens = size_of(settings, "training.num_tokens_per_microbatch_per_dp_rank", 0)
    rounds = size_of(settings, "parallelism.num_pp_microbatches") if has_stages else 1
    step_tokens = size_of(settings, "training.num_tokens_per_train_step", tokens * rounds * dp)
    if not (seq and step_tokens) or step_tokens % seq:
        raise InputError(
            f"the batch of --config {settings.flags.value('config') or ''} is not known. Let tune "
            "ask torchtitan, or give --training.max_context_length, and "
            "--training.num_tokens_per_train_step as a multiple."
        )
    return max(1, tokens // seq), step_tokens // seq


def local_batch(x: core.Layout, spec: Spec) -> int:
    """The sequences that a rank of 0.2 takes in each turn of its accumulation loop."""
    own = spec.command.sizes["local_batch"]
    # A pipeline's local batch is a rank's whole share of the step, unless the user's still fits.
    is_own = is_as_present(x, spec, core.MP, core.PP, core.MBS) and x.gbs % (x.dp * own) == 0
    return own if is_own else x.gbs // x.dp if x.pp > 1 else x.mbs


def _write_batch(flags: Flags, context: LaunchContext) -> Changes:
    """Writes mbs and gbs: in sequences for 0.2, and in tokens for later releases."""
    x, seq = context.layout, context.command.sizes["seq"]
    if COUNTS_TOKENS not in context.command.features:
        return {
            "training.global_batch_size": x.gbs,
            "training.local_batch_size": local_batch(x, context.job.spec),
            "parallelism.pipeline_parallel_microbatch_size": x.mbs,
        }
    return {
        "training.num_tokens_per_train_step": x.gbs * seq,
        "training.num_tokens_per_microbatch_per_dp_rank": x.mbs * seq,
        "parallelism.num_pp_microbatches": x.micro_batches if x.pp > 1 else 1,
        **({"training.disable_cuda_graphs": True} if x.pp > 1 else {}),
    }


def toggled(name: str, is_on: bool) -> Changes:
    """A switch's flags for this value. Its `no_` form goes over the config's."""
    return {name: is_on, name.replace(".", ".no_"): not is_on}


def _toggle(knob: Knob, flag: Callable[[Sequence[str]], str]) -> Binding:
    """A switch whose flag depends on the release's features."""

    def read(settings: Settings) -> bool:
        on, off = toggled(flag(settings.features), True)
        return settings.flags.is_on(on) and not settings.flags.has(off)

    return Binding(
        knob, read=read, write=lambda _, c: toggled(flag(c.command.features), c.layout[knob])
    )


def _async_tp_flag(features: Sequence[str]) -> str:
    section = "compile" if COUNTS_TOKENS in features else "parallelism"
    return f"{section}.enable_async_tensor_parallel"


BINDINGS = (
    Binding(core.DP, read=_read_dp),
    Binding(core.ZERO, read=_read_zero, write=_write_sharding),
    Binding(core.MP, _TP),
    Binding(core.PP, _PP),
    Binding(core.CP, _CP),
    Binding(core.EP, _EP, write=_write_ep),
    Binding(core.INTERLEAVE, read=_read_interleave, write=_write_interleave),
    Binding(core.SEQUENCE_PARALLEL, read=_read_sequence_parallel, write=_write_sequence_parallel),
    Binding(core.RECOMPUTE, read=_read_recompute, write=_write_recompute),
    Binding(core.MBS, read=lambda settings: _read_batch(settings)[0]),
    Binding(core.GBS, read=lambda settings: _read_batch(settings)[1], write=_write_batch),
    _toggle(COMPILE, lambda _: "compile.enable"),
    _toggle(TP_OVERLAP, _async_tp_flag),
    Binding(RECOMPUTE_EVERY, read=_read_every, write=_write_every, shares_flags=True),
    Binding(
        SCHEDULE,
        read=_read_schedule,
        write=lambda _, context: {_SCHEDULE: _SCHEDULES[context.layout[SCHEDULE]]},
        stays=lambda x: x.interleave == 1,
    ),
    Binding(HSDP, write=_write_hsdp),  # the user's own replicas are a size
    Binding(
        FP8,
        read=lambda settings: "float8" in (settings.flags.value(_CONVERTERS) or ""),
        write=lambda _, c: {_CONVERTERS: "quantize.linear.float8" if c.layout[FP8] else ""},
    ),
)


def offered(settings: Settings, packages: Sequence[str] | None) -> dict[Knob, Sequence[Value]]:
    """The switches for this command. `packages` are its Python's, if it was asked."""
    compiles = packages is None or "triton" in packages
    found: dict[Knob, Sequence[Value]] = {SCHEDULE: ("1f1b", "zero_bubble", "zbv")}
    found |= {knob: knob.values for knob in (COMPILE, TP_OVERLAP) if compiles}
    found |= {HSDP: HSDP.values} if size_of(settings, REPLICAS) == 1 else {}
    if not (COUNTS_TOKENS in settings.features or has_budget(settings)):
        found[RECOMPUTE_EVERY] = (0, 2, 3, 4)
    return found
