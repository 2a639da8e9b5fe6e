"""Megatron's global batch: one number, or a schedule that is tuned at its last batch."""

import re

from tuner.adapters.bindings import Changes, Settings
from tuner.adapters.context import LaunchContext
from tuner.command.flags import Flags
from tuner.errors import InputError

SCHEDULE, GLOBAL = "step-batch-size-schedule", "global-batch-size"
EVALUATION = "eval-micro-batch-size"  # also a feature: the checkout is known to have this flag
_NUMBER = r"(\d{1,18}(?:\.\d+)?)([KMBT]?)"


def scheduled_batches(flags: Flags) -> list[int]:
    """The schedule's global batches, in the order of training; none without a schedule."""
    steps = []
    for entry in (flags.value(SCHEDULE) or "").replace(",", " ").split():
        if not (match := re.fullmatch(f"{_NUMBER}:{_NUMBER}", entry.upper())):
            raise InputError(
                f"--{SCHEDULE}: {entry!r} is not of the form 250B:1536. Check its quotes."
            )
        numbers = (match.group(1, 2), match.group(3, 4))
        steps.append([float(n) * 1000 ** " KMBT".index(unit or " ") for n, unit in numbers])
    return [round(batch) for _, batch in sorted(steps)]


def read_batch(settings: Settings) -> int | None:
    """Reads the global batch, if the command gives one."""
    stated, batches = settings.flags.count(GLOBAL), scheduled_batches(settings.flags)
    if batches and stated not in (None, batches[-1]):
        raise InputError(
            f"--{GLOBAL} is {stated}, and --{SCHEDULE} ends at {batches[-1]}. Megatron refuses the "
            "two together: remove one."
        )
    return batches[-1] if batches else stated


def run_samples(flags: Flags, gbs: int | None) -> int | None:
    """The samples that the command trains on, if it says. A schedule counts at its last batch."""
    iterations = flags.count("train-iters")
    return flags.count("train-samples") or (iterations and gbs and iterations * gbs)


def write_batch(flags: Flags, context: LaunchContext) -> Changes:
    """Writes the global batch, unless a schedule gives it."""
    return {} if flags.has(SCHEDULE) else {GLOBAL: context.layout.gbs}


def with_own_evaluation(flags: Flags, context: LaunchContext) -> Flags:
    """The flags with evaluation held at the user's micro-batch, where the layout multiplies it."""
    command, mbs = context.command, context.layout.mbs
    own = command.present.mbs if command.present else mbs
    # The overlap's buffers and the graphs are made for the training's micro-batch.
    is_set = flags.has(EVALUATION, "tp-comm-overlap", "cuda-graph-impl", "*-cuda-graph")
    may_hold = EVALUATION in command.features and not is_set and mbs != own and mbs % own == 0
    return flags.setting([(EVALUATION, own)]) if may_hold else flags


def with_one_batch(flags: Flags, context: LaunchContext) -> Flags:
    """The flags with the schedule alone, as one word; in a trial, with its last batch instead."""
    if not flags.has(SCHEDULE):
        return flags
    if context.is_trial:
        return flags.without(SCHEDULE).setting([(GLOBAL, context.layout.gbs)])
    return flags.without(GLOBAL).changing([(SCHEDULE, str(flags.value(SCHEDULE)))])
