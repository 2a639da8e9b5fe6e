"""The knobs as Megatron-LM's flags."""

from collections.abc import Callable

from tuner.adapters.bindings import Binding, Changes, Settings, in_place_of
from tuner.adapters.context import LaunchContext
from tuner.adapters.megatron import batch, stages, switches
from tuner.adapters.megatron.reading import FSDP, HAS_SCATTER_GATHER, LACKS
from tuner.command.flags import Flags
from tuner.knobs import layout as core

_CP = "context-parallel-size"
_RECOMPUTATION = (core.RECOMPUTE, core.RECOMPUTE_LAYERS, core.PARTITION_ACTIVATIONS)
_RECOMPUTE_FLAGS = (
    *("recompute-granularity", "recompute-method", "recompute-num-layers", "recompute-activations"),
    *("checkpoint-activations", "checkpoint-num-layers", "activations-checkpoint-*"),
    *("distribute-*-activations", "partition-activations"),
)
_SPANS = ("recompute-num-layers", "checkpoint-num-layers", "activations-checkpoint-num*")
_ZERO_STAGES = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}


def _read_scatter_gather(settings: Settings) -> bool:
    is_off = settings.flags.has("no-scatter-gather-tensors-*")
    return HAS_SCATTER_GATHER in settings.features and not is_off


def _write_scatter_gather(flags: Flags, context: LaunchContext) -> Changes:
    """Sets the flag that turns scatter-gather off. Checkouts that have it default to on."""
    x, has_it = context.layout, HAS_SCATTER_GATHER in context.command.features
    changes = {"no-scatter-gather-tensors-in-pipeline": not x.scatter_gather}
    return changes if has_it and core.SCATTER_GATHER.has_effect(x) else {}


def _read_recompute(settings: Settings) -> str:
    """Reads the flags of current Megatron-LM, of old checkouts and of Megatron-DeepSpeed."""
    flags, granularity = settings.flags, settings.flags.value("recompute-granularity")
    if granularity == "full" or flags.has("checkpoint-activations", "activations-*-method"):
        return "full"
    return "selective" if granularity or flags.has("recompute-activations") else "none"


def _read_span(settings: Settings) -> int:
    is_block = settings.flags.value("recompute-method") == "block"
    span = settings.flags.count(*_SPANS) or 1
    return span if _read_recompute(settings) == "full" and not is_block else 1


def _read_partitioning(settings: Settings) -> bool:
    flags = settings.flags
    is_deepspeeds = flags.has("partition-activations") and flags.has("deepspeed-activation-*")
    return is_deepspeeds or flags.has("distribute-*-activations")


def recompute_binding(write_full: Callable[[Flags, LaunchContext], Changes]) -> Binding:
    """The binding that writes all three recomputation knobs, if full then by `write_full`."""

    def write(flags: Flags, context: LaunchContext) -> Changes:
        if context.keeps(*_RECOMPUTATION, core.MP, core.PP, core.INTERLEAVE, core.ZERO):
            return {}
        if context.layout.recompute == "selective":
            return in_place_of(_RECOMPUTE_FLAGS, {"recompute-granularity": "selective"})
        full = write_full(flags, context) if context.layout.recompute == "full" else {}
        return in_place_of((*_RECOMPUTE_FLAGS, "recompute-modules"), full)

    return Binding(core.RECOMPUTE, read=_read_recompute, write=write)


def _write_full_recomputation(flags: Flags, context: LaunchContext) -> Changes:
    x = context.layout.effective()
    span, is_split = x.recompute_layers, x.partition_activations
    if f"{LACKS}recompute-granularity" in context.command.features:
        mode: Changes = {"checkpoint-activations": True, "checkpoint-num-layers": span}
        return {**mode, "distribute-checkpointed-activations": is_split}
    mode = {"recompute-granularity": "full", "recompute-method": "uniform"}
    return {**mode, "recompute-num-layers": span, "distribute-saved-activations": is_split}


def _read_zero(settings: Settings) -> int:
    if settings.flags.has(*FSDP):
        return _ZERO_STAGES.get(settings.flags.value("data-parallel-sharding-strategy") or "", 3)
    return int(settings.flags.has("use-distributed-optimizer"))


def _write_zero(flags: Flags, context: LaunchContext) -> Changes:
    x, dependents = context.layout, ("overlap-param-gather*", switches.INSTANCES)
    if flags.has(*FSDP) or not core.ZERO.has_effect(x):  # experts may still have a dp
        return {}
    return in_place_of(() if x.zero else dependents, {"use-distributed-optimizer": x.zero == 1})


def ep_binding(flag: str) -> Binding:
    """The binding of ep to `flag`. The forks name it differently, and old checkouts have none."""
    names = (flag, "expert-model-parallel-size", "moe-expert-parallel-size")
    return Binding(
        core.EP,
        read=lambda settings: settings.flags.count(*names),
        write=lambda flags, c: {flag: c.layout.ep} if c.layout.ep > 1 or flags.has(flag) else {},
    )


def _write_cp(flags: Flags, context: LaunchContext) -> Changes:
    """Writes a cp that differs from the user's, if it is above 1 or has a flag to overwrite."""
    is_needed = context.layout.cp > 1 or flags.has(_CP)
    return {_CP: context.layout.cp} if is_needed and not context.keeps(core.CP) else {}


BINDINGS = (
    Binding(core.INTERLEAVE, read=stages.read_interleave, write=stages.write_interleave),
    Binding(core.SCATTER_GATHER, read=_read_scatter_gather, write=_write_scatter_gather),
    Binding(
        core.CP, read=lambda s: s.flags.count(_CP, "ds-sequence-parallel-size"), write=_write_cp
    ),
    ep_binding("expert-model-parallel-size"),
    Binding(core.MP, "tensor-model-parallel-size"),
    Binding(core.PP, "pipeline-model-parallel-size", dependents=("defer-embedding-wgrad-compute",)),
    Binding(core.SEQUENCE_PARALLEL, "sequence-parallel", dependents=("tp-comm-overlap",)),
    Binding(core.MBS, "micro-batch-size"),
    Binding(core.GBS, read=batch.read_batch, write=batch.write_batch),
    recompute_binding(_write_full_recomputation),
    Binding(core.RECOMPUTE_LAYERS, read=_read_span),
    Binding(core.PARTITION_ACTIVATIONS, read=_read_partitioning),
    Binding(core.ZERO, read=_read_zero, write=_write_zero),
    *switches.BINDINGS,
)
