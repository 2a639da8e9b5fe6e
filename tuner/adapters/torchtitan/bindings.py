"""The knobs as torchtitan's flags."""

from math import prod
from typing import Any

from tuner.adapters.bindings import Binding, Custom, Option, Settings, Switch
from tuner.adapters.context import LaunchContext, command_of, is_as_present
from tuner.adapters.torchtitan import switches
from tuner.adapters.torchtitan.reading import COUNTS_TOKENS, seq_of, size_of
from tuner.adapters.torchtitan.switches import REPLICAS, SCHEDULE_FLAG, SCHEDULES
from tuner.command.flags import Flags
from tuner.errors import InputError
from tuner.knobs.layout import (
    CP,
    DP,
    EP,
    GBS,
    INTERLEAVE,
    MBS,
    MP,
    PP,
    RECOMPUTE,
    SEQUENCE_PARALLEL,
    ZERO,
    Layout,
)
from tuner.knobs.switches import SCHEDULE
from tuner.spec.schema import Spec

_RESHARDING = "parallelism.fsdp_reshard_after_forward"
_NO_SEQUENCE_PARALLEL = "parallelism.no-enable-sequence-parallel"
_TP, _PP, _CP, _EP = (
    f"parallelism.{kind}_parallel_degree" for kind in ("tensor", "pipeline", "context", "expert")
)


def _dp_of(settings: Settings) -> int:
    return max(1, settings.ranks // prod(size_of(settings, name) for name in (_TP, _PP, _CP)))


def _read_sharding(settings: Settings) -> dict[str, Any]:
    """Reads dp, and the ZeRO stage that FSDP amounts to: 3 if it reshards, else 2; 0 for DDP."""
    dp, resharding = _dp_of(settings), settings.text(_RESHARDING, "default")
    reshards = resharding == "always" or (resharding == "default" and size_of(settings, _PP) == 1)
    is_ddp = size_of(settings, REPLICAS) >= dp > 1
    return {"dp": dp, "zero": 0 if is_ddp else 3 if reshards else 2}


def _write_sharding(flags: Flags, context: LaunchContext) -> Flags:
    x = context.layout
    replicas = context.command.sizes["replicas"] if x.zero and x.dp > 1 else x.dp
    return flags.setting(
        [
            (REPLICAS, replicas),
            ("parallelism.data_parallel_shard_degree", x.dp // replicas),
            (_RESHARDING, "never" if x.zero == 2 else "always" if x.pp > 1 else "default"),
        ]
    )


def _read_schedule(settings: Settings) -> dict[str, Any]:
    has_one_chunk = settings.text(SCHEDULE_FLAG, "1F1B").lower() in ("1f1b", "gpipe")
    return {"interleave": 1 if has_one_chunk or size_of(settings, _PP) == 1 else 2}


def _write_schedule(flags: Flags, context: LaunchContext) -> Flags:
    if context.keeps(PP, INTERLEAVE):
        return flags
    schedule = "1F1B" if context.layout.interleave == 1 else SCHEDULES[context.layout[SCHEDULE]]
    flags = flags.setting([(SCHEDULE_FLAG, schedule)])
    return flags.setting([("parallelism.pipeline_parallel_layers_per_stage", "None")])


def _changes_ep(context: LaunchContext) -> bool:
    """True if the flag must be written. The ep of a config that could not be read stays."""
    is_known = context.command.present is not None or context.flags.has(_EP)
    return context.layout.ep > 1 or (is_known and not context.keeps(EP))


def _changes_sequence_parallel(context: LaunchContext) -> bool:
    """True if the flag must be written. 0.2 has none, and always splits the sequence."""
    has_flag = COUNTS_TOKENS in context.command.features
    present = context.command.present
    is_on = present.sequence_parallel if present else not context.flags.has(_NO_SEQUENCE_PARALLEL)
    return has_flag and context.layout.mp > 1 and context.layout.sequence_parallel != is_on


def _read_batch(settings: Settings) -> dict[str, Any]:
    """Reads mbs and gbs, both in sequences, and the recomputation mode."""
    dp, has_stages = _dp_of(settings), size_of(settings, _PP) > 1
    mode = settings.text("activation_checkpoint.mode")
    found = {"recompute": mode if mode in ("none", "full") else "selective"}
    if COUNTS_TOKENS not in settings.features:
        local = size_of(settings, "training.local_batch_size", 8)
        stage_mbs = size_of(settings, "parallelism.pipeline_parallel_microbatch_size")
        gbs = size_of(settings, "training.global_batch_size", local * dp)
        return {**found, "mbs": stage_mbs if has_stages else local, "gbs": gbs}
    seq = seq_of(settings)
    tokens = size_of(settings, "training.num_tokens_per_microbatch_per_dp_rank", 0)
    rounds = size_of(settings, "parallelism.num_pp_microbatches") if has_stages else 1
    step_tokens = size_of(settings, "training.num_tokens_per_train_step", tokens * rounds * dp)
    if not (seq and step_tokens) or step_tokens % seq:
        raise InputError(
            f"the batch of --config {settings.text('config')} is not known. Let tune ask "
            "torchtitan, or give --training.max_context_length, and "
            "--training.num_tokens_per_train_step as a multiple."
        )
    return {**found, "mbs": max(1, tokens // seq), "gbs": step_tokens // seq}


def _write_batch(flags: Flags, context: LaunchContext) -> Flags:
    counts_tokens = COUNTS_TOKENS in context.command.features
    return (_with_batch_in_tokens if counts_tokens else _with_batch_in_sequences)(flags, context)


def local_batch(x: Layout, spec: Spec) -> int:
    """The sequences that a rank of 0.2 takes in each turn of its accumulation loop."""
    own = command_of(spec).sizes["local_batch"]
    # A pipeline's local batch is a rank's whole share of the step, unless the user's still fits.
    is_own = is_as_present(x, spec, MP, PP, MBS) and x.gbs % (x.dp * own) == 0
    return own if is_own else x.gbs // x.dp if x.pp > 1 else x.mbs


def _with_batch_in_sequences(flags: Flags, context: LaunchContext) -> Flags:
    """Writes the batch and recomputation for 0.2, which counts sequences."""
    x = context.layout
    if not context.keeps(RECOMPUTE):
        flags = flags.setting([("activation_checkpoint.mode", x.recompute)])
    return flags.setting(
        [
            ("training.global_batch_size", x.gbs),
            ("training.local_batch_size", local_batch(x, context.job.spec)),
            ("parallelism.pipeline_parallel_microbatch_size", x.mbs),
        ]
    )


def _with_batch_in_tokens(flags: Flags, context: LaunchContext) -> Flags:
    """Writes the batch for releases after 0.2, which count tokens."""
    x, seq = context.layout, context.command.sizes["seq"]
    return flags.setting(
        [
            ("training.num_tokens_per_train_step", x.gbs * seq),
            ("training.num_tokens_per_microbatch_per_dp_rank", x.mbs * seq),
            ("parallelism.num_pp_microbatches", x.micro_batches if x.pp > 1 else 1),
            *([("training.disable_cuda_graphs", True)] if x.pp > 1 else []),
        ]
    )


BINDINGS: tuple[Binding, ...] = (
    Custom((DP, ZERO), _read_sharding, _write_sharding),
    Option(MP, _TP),
    Option(PP, _PP),
    Option(CP, _CP),
    Option(EP, _EP, when=_changes_ep),
    Custom((INTERLEAVE,), _read_schedule, _write_schedule),
    Switch(
        SEQUENCE_PARALLEL,
        "parallelism.enable-sequence-parallel",
        off=_NO_SEQUENCE_PARALLEL,
        is_on_unasked=True,
        when=_changes_sequence_parallel,
    ),
    Custom((MBS, GBS, RECOMPUTE), _read_batch, _write_batch),
    *switches.BINDINGS,
)
