"""The knobs as Megatron-LM's flags."""

from collections.abc import Callable
from typing import Any

from tuner.adapters.bindings import Binding, Custom, Option, Settings, Switch
from tuner.adapters.context import LaunchContext
from tuner.adapters.megatron import batch, stages, switches
from tuner.adapters.megatron.reading import FSDP, HAS_SCATTER_GATHER, LACKS
from tuner.command.flags import Flags
from tuner.knobs.layout import (
    CP,
    EP,
    GBS,
    INTERLEAVE,
    MBS,
    MP,
    PARTITION_ACTIVATIONS,
    PP,
    RECOMPUTE,
    RECOMPUTE_LAYERS,
    SCATTER_GATHER,
    SEQUENCE_PARALLEL,
    ZERO,
)

_RECOMPUTATION = (RECOMPUTE, RECOMPUTE_LAYERS, PARTITION_ACTIVATIONS)
_RECOMPUTE_FLAGS = (
    *("recompute-granularity", "recompute-method", "recompute-num-layers", "recompute-activations"),
    *("checkpoint-activations", "checkpoint-num-layers", "activations-checkpoint-*"),
    *("distribute-*-activations", "partition-activations"),
)
_ZERO_STAGES = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}


def _read_scatter_gather(settings: Settings) -> dict[str, Any]:
    is_off = settings.flags.has("no-scatter-gather-tensors-*")
    return {"scatter_gather": HAS_SCATTER_GATHER in settings.features and not is_off}


def write_scatter_gather(flags: Flags, context: LaunchContext) -> Flags:
    """Sets the flag that turns scatter-gather off. Checkouts that have it default to on."""
    x = context.layout
    if HAS_SCATTER_GATHER in context.command.features and SCATTER_GATHER.has_effect(x):
        return flags.setting([("no-scatter-gather-tensors-in-pipeline", not x.scatter_gather)])
    return flags


def _read_recomputation(settings: Settings) -> dict[str, Any]:
    """Reads the flags of current Megatron-LM, of old checkouts and of Megatron-DeepSpeed."""
    flags, granularity = settings.flags, settings.text("recompute-granularity")
    mode = "selective" if granularity or flags.has("recompute-activations") else "none"
    has_old_flag = flags.has("checkpoint-activations", "activations-checkpoint-method")
    if granularity == "full" or has_old_flag:
        mode = "full"
    partitions = flags.has("distribute-saved-activations", "distribute-checkpointed-activations")
    partitions |= flags.has("partition-activations") and flags.has("deepspeed-activation-*")
    is_uniform = mode == "full" and flags.value("recompute-method") != "block"
    span = flags.count(
        "recompute-num-layers", "checkpoint-num-layers", "activations-checkpoint-num*"
    )
    return {
        "recompute": mode,
        "recompute_layers": (span or 1) if is_uniform else 1,
        "partition_activations": partitions,
    }


def recomputation_binding(write_full: Callable[[Flags, LaunchContext], Flags]) -> Custom:
    """The binding of the three recomputation knobs. `write_full` writes full recomputation."""

    def write(flags: Flags, context: LaunchContext) -> Flags:
        if context.keeps(*_RECOMPUTATION, MP, PP, INTERLEAVE, ZERO):
            return flags
        flags, mode = flags.without(*_RECOMPUTE_FLAGS), context.layout.recompute
        if mode == "selective":
            return flags.setting([("recompute-granularity", "selective")])
        flags = flags.without("recompute-modules")
        return write_full(flags, context) if mode == "full" else flags

    return Custom(_RECOMPUTATION, _read_recomputation, write)


def _write_full_recomputation(flags: Flags, context: LaunchContext) -> Flags:
    x = context.layout.effective()
    if f"{LACKS}recompute-granularity" in context.command.features:
        names = "checkpoint-num-layers", "distribute-checkpointed-activations"
        flags = flags.setting([("checkpoint-activations", True)])
    else:
        names = "recompute-num-layers", "distribute-saved-activations"
        flags = flags.setting([("recompute-granularity", "full"), ("recompute-method", "uniform")])
    return flags.setting(zip(names, (x.recompute_layers, x.partition_activations), strict=True))


def _read_zero(settings: Settings) -> dict[str, Any]:
    if settings.flags.has(*FSDP):
        return {"zero": _ZERO_STAGES.get(settings.text("data-parallel-sharding-strategy"), 3)}
    return {"zero": int(settings.flags.has("use-distributed-optimizer"))}


def _write_zero(flags: Flags, context: LaunchContext) -> Flags:
    if flags.has(*FSDP) or not ZERO.has_effect(context.layout):  # experts may still have a dp
        return flags
    if context.layout.zero == 0:
        flags = flags.without("overlap-param-gather*", "num-distributed-optimizer-instances")
    return flags.setting([("use-distributed-optimizer", context.layout.zero == 1)])


def ep_binding(flag: str) -> Option:
    """The binding of ep to `flag`. The forks name it differently, and old checkouts have none."""
    return Option(
        EP,
        flag,
        aliases=("expert-model-parallel-size", "moe-expert-parallel-size"),
        when=lambda context: context.layout.ep > 1 or context.flags.has(flag),
    )


def _needs_cp_flag(context: LaunchContext) -> bool:
    """True if cp differs from the user's, and is above 1 or has a flag to overwrite."""
    is_needed = context.layout.cp > 1 or context.flags.has("context-parallel-size")
    return is_needed and not context.keeps(CP)


BINDINGS: tuple[Binding, ...] = (
    Custom((INTERLEAVE,), stages.read_interleave, stages.write_interleave),
    Custom((SCATTER_GATHER,), _read_scatter_gather, write_scatter_gather),
    Option(
        CP, "context-parallel-size", aliases=("ds-sequence-parallel-size",), when=_needs_cp_flag
    ),
    ep_binding("expert-model-parallel-size"),
    Option(MP, "tensor-model-parallel-size"),
    Option(PP, "pipeline-model-parallel-size", dependents=("defer-embedding-wgrad-compute",)),
    Switch(SEQUENCE_PARALLEL, "sequence-parallel", dependents=("tp-comm-overlap",)),
    Option(MBS, "micro-batch-size"),
    Custom((GBS,), batch.read_batch, batch.write_batch),
    recomputation_binding(_write_full_recomputation),
    Custom((ZERO,), _read_zero, _write_zero),
    *switches.BINDINGS,
)
