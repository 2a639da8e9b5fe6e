"""The flags that keep a Megatron trial short and harmless."""

import os
from dataclasses import replace
from pathlib import Path

from tuner.adapters.context import LaunchContext, flags_of
from tuner.adapters.megatron import batch
from tuner.adapters.megatron.reading import is_current
from tuner.command.flags import Flags
from tuner.command.launch import File, Launch
from tuner.spec.schema import Spec

_CHECKPOINTS_AND_TRACKERS = (
    *("save", "save-*", "load", "load-tag", "pretrained-checkpoint", "finetune", "async-save"),
    *("use-checkpoint-*", "ckpt-step", "ckpt-convert-*", "non-persistent-*", "exit-on-missing-*"),
    *("universal-checkpoint", "load-main-params-from-ckpt", "kill-switch-*", "replication*"),
    *("tensorboard-dir", "wandb-*", "mlflow-*", "comet-*", "codecarbon-dir", "profile"),
    *("record-memory-history", "memory-snapshot-path", "config-logger-dir", "adlr-autoresume*"),
    *("logits-save-*", "result-rejected-tracker-filename"),
    # Each of these refuses to start without --save.
    *("moe-use-upcycling", "enable-ft-package", "calc-ft-timeouts"),
)
_DATA = ("*data-path", "*data-args-path", "data-cache-path", "dataloader-fast-cache-load")
_BUILT = ("core/datasets", "data", "fused_kernels/build", "legacy/fused_kernels/build")
_TRIAL_LOSS_SCALE = 4096  # from 2**32, fp16 skips about 18 steps before it applies one
_FEWEST_STEPS = 32  # that a trial may be held to, so that it ends before an evaluation


def caches(spec: Spec) -> list[str]:
    """Where rank 0 puts its datasets' indices and compiled helpers, which every node reads."""
    flags, is_new = flags_of(spec), is_current(spec)

    def exists(path: str) -> bool:
        return os.access(Path(spec.command.directory, path), os.F_OK)

    found = [path for each in _BUILT if exists(path := f"megatron/{each}")]
    if stated := flags.value("data-cache-path"):
        return [*found, stated]
    words = " ".join(map(str, flags.only("*data-path").words)).split()
    prefixes = (Path(word) for word in words if exists(f"{word}.idx"))
    return found + [str(x / "cache" if is_new else x.parent / "index-cache") for x in prefixes]


def without_outputs(flags: Flags) -> Flags:
    """The flags without checkpoints, trackers, profilers and dumps."""
    guarded = flags.without(*_CHECKPOINTS_AND_TRACKERS)
    return guarded.changing([("trigger-path", File("triggers"))])


def for_asking(flags: Flags) -> Flags:
    """The flags for a run that only parses them, with a schedule's last batch in its place."""
    batches = batch.scheduled_batches(flags)
    last = [(batch.SCHEDULE, None), (batch.GLOBAL, batches[-1])] if batches else []
    return without_outputs(flags).setting([*last, ("exit-interval", 1)])


def for_a_rehearsal(launch: Launch, steps: int) -> Launch:
    """A trial's launch as a lone rank. It gets mock data, as only rank 0 builds an index."""
    flags = Flags(launch.command[1:]).without(*_DATA)
    flags = flags.setting([("mock-data", True), ("fake-process-group", True)])
    return replace(launch, command=(launch.command[0], *flags.words))


def for_a_trial(flags: Flags, context: LaunchContext) -> Flags:
    """The flags for a short run that logs every step, and neither saves nor evaluates."""
    steps, interval = context.steps, flags.count("eval-interval") or 0
    if (flags.count("train-iters") or steps) < steps:
        flags = flags.setting([("train-iters", steps)])
    flags = without_outputs(flags).without("exit-*", "rampup-batch-size")
    # The evaluation flags are part of the data cache's key. Other values would add files to it.
    has_cache = flags.has("*data-path", "*data-args-path") and not flags.has("mock-data")
    evaluation = {"eval-iters": 0, "eval-interval": 10**6}
    if has_cache and interval > _FEWEST_STEPS:
        steps, evaluation = min(steps, interval - 1), {}
    limits: dict[str, int] = {"exit-interval": steps, "log-interval": 1}
    limits |= {} if flags.has("dataloader-fast-cache-load") else evaluation
    limits["initial-loss-scale"] = context.job.precision == "fp16" and _TRIAL_LOSS_SCALE
    return flags.setting([*limits.items(), ("no-one-logger", is_current(context.job.spec))])
