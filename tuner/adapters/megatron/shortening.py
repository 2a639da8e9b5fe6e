"""Short steps in Megatron: a batch schedule where the checkout has one, else a smaller batch.

Megatron lets the number of micro-batches rise, and never fall. So a scheduled trial takes steps of
few micro-batches and then of more. It ends before the whole ones, which keep the data's length.
"""

from itertools import groupby

from tuner.adapters.context import LaunchContext, captures_graphs, warmup_steps
from tuner.adapters.megatron.batch import GLOBAL, SCHEDULE
from tuner.adapters.megatron.reading import HAS_SCHEDULE
from tuner.command.flags import Flags
from tuner.knobs.switches import EP_OVERLAP

# These count in iterations or micro-batches of the user's own batch.
_NEED_WHOLE_STEPS = (
    *("perform-rl-step", "phase-transition-iterations", "start-eval-at-iter", "iterations-to-skip"),
    *("microbatch-group-size-per-v*", "skip-train-iteration-range", "train-tokens", "curriculum*"),
    "eval-micro-batch-size",
)
_SPARE_STEPS = 3  # for fp16's skips, or for steps that scatter
_MOST_REACH = 16  # a whole step's micro-batches over the gap of the counts; it multiplies the noise
_LEAST_TOKENS = 2**17  # for each replica; the update is then about 5% of a step on an H100
_DEFAULT_EVAL_ITERS = 100


def shortened(flags: Flags, context: LaunchContext) -> tuple[Flags, tuple[int, ...]]:
    """A trial's flags with short steps, and each step's micro-batches, of which the last repeats.

    Where short steps cannot be had, the flags are unchanged and there are no counts.
    """
    x, seq = context.layout, flags.count("seq-length")
    if context.short_counts is None or not seq or flags.has(*_NEED_WHOLE_STEPS):
        return flags, ()
    counts = _scheduled_counts(context, *context.short_counts)
    if _can_schedule(flags, context, counts):
        flags = _in_smaller_iterations(flags, x.micro_batches, is_scheduled=True)
        flags = _times(flags, counts[0], "lr-warmup-iters")  # the same rate at the same step
        schedule = _schedule(counts, x.dp * x.mbs, seq)
        return flags.without(GLOBAL, "decrease-batch-*").setting([(SCHEDULE, schedule)]), counts
    least = max(context.short_counts[1], -(-_LEAST_TOKENS // (x.mbs * seq)))
    for count in range(-(-least // x.pp) * x.pp, x.micro_batches // 2 + 1, x.pp):
        if x.micro_batches % count == 0:
            flags = _in_smaller_iterations(flags, x.micro_batches // count, is_scheduled=False)
            return flags.setting([(GLOBAL, count * x.dp * x.mbs)]), (count,)
    return flags, ()


def _scheduled_counts(context: LaunchContext, few: int, many: int) -> tuple[int, ...]:
    """Each step's micro-batches, up to the first whole step."""
    x, spec = context.layout, context.job.spec
    if x.interleave > 1 or x[EP_OVERLAP] is True:
        # Megatron reports its peak after the first steps, and these schedules hold more in flight.
        few, many = few + x.pp, many + x.pp
    many = max(many, few + x.micro_batches // _MOST_REACH // x.pp * x.pp)
    first = warmup_steps(spec, x) + max(2, spec.trial.steps - 1)
    first += _SPARE_STEPS * (context.job.precision == "fp16")
    return (few,) * first + (many,) * (spec.trial.steps + _SPARE_STEPS) + (x.micro_batches,)


def _can_schedule(flags: Flags, context: LaunchContext, counts: tuple[int, ...]) -> bool:
    """True if the checkout has schedules, and this one ends in time and keeps the data cache."""
    if HAS_SCHEDULE not in context.command.features or context.command.deepspeed_json:
        return False
    if captures_graphs(context.job.spec):  # for one count
        return False
    if len(counts) + context.job.spec.trial.steps > (flags.count("exit-interval") or 0):
        return False
    samples, interval = flags.count("train-samples"), flags.count("eval-interval")
    if flags.has("train-iters") or not (samples and interval):
        return True
    x = context.layout
    iterations = len(counts) - (sum(counts) * x.dp * x.mbs - samples) // x.gbs
    return iterations // interval == samples // x.gbs // interval


def _schedule(counts: tuple[int, ...], samples_each: int, seq: int) -> str:
    """The schedule's text. Its thresholds are tokens."""
    entries, tokens = [], 0
    for count, steps in groupby(counts):
        entries.append(f"{tokens}:{count * samples_each}")
        tokens += len(list(steps)) * count * samples_each * seq
    return ",".join(entries)


def _in_smaller_iterations(flags: Flags, factor: int, *, is_scheduled: bool) -> Flags:
    """The flags for iterations that are `factor` times smaller, with as many samples in all.

    The numbers of samples are the key of the data cache, which a trial must not add to. Under a
    schedule, Megatron counts one micro-batch on each replica as an iteration's samples.
    """
    flags = _times(flags, factor, "train-iters", "lr-decay-iters", "lr-wsd-decay-iters")
    if flags.has("train-iters") or not is_scheduled:
        flags = _times(flags, factor, "eval-interval")
    if flags.has("eval-global-batch-size"):
        return flags
    if not flags.has("eval-iters"):
        flags = flags.setting([("eval-iters", _DEFAULT_EVAL_ITERS)])
    return _times(flags, factor, "eval-iters")


def _times(flags: Flags, factor: int, *names: str) -> Flags:
    """The flags with each of these, where it is given, multiplied by `factor`."""
    counts = {name: flags.count(name) for name in names}
    return flags.changing((name, str(factor * count)) for name, count in counts.items() if count)
