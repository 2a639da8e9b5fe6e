"""What one rehearsed rank's output says: its peak, its compute time, or why it has neither."""

import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

from tuner.adapters.context import warmup_steps
from tuner.command.launch import Launch
from tuner.dispatch.trial.recorder import Recorder
from tuner.knobs.layout import Layout
from tuner.logs.readings import Fact, Peak, Step
from tuner.records import Outcome
from tuner.rehearsal.launches import rehearsing
from tuner.space.shortening import extrapolated_s
from tuner.spec.job import Job
from tuner.store.rehearsals import Rehearsal

_REQUEST = re.compile(r"[Tt]ried to allocate (\d+(?:\.\d+)?) ?(bytes|[KMGTP]iB)")
_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB")
_GARBAGE_BYTES = 2**40  # a size read from a buffer that no peer has filled


def rehearsal_of(job: Job, layout: Layout, run: Recorder, launch: Launch) -> Rehearsal:
    """What a lone rank has shown, once it has ended."""
    is_trusted = rehearsing(job.spec).is_trusted
    steps = [step for step in run.found(Step) if step.is_applied]
    probed = (each for each in run.reports[0] if each["event"] == "peak")
    peaks = [Peak(each["alloc_mib"], each["reserved_mib"]) for each in probed]
    peak = reduce(Peak.highest, run.found(Peak) if launch.probe is None else peaks, Peak())
    is_slowed = bool(peaks) and job.device == "cpu"  # there the probe counts every tensor
    if cause := _problem(job, run, steps, peak):
        outcome = "oom" if run.statuses.get(0) and _ran_out(job, run) else "failed"
        return Rehearsal(layout=layout, outcome=outcome, cause=cause, is_trusted=is_trusted)
    return Rehearsal(
        layout=layout,
        outcome="ok",
        mem_alloc_mib=peak.alloc_mib,
        mem_reserved_mib=peak.reserved_mib,
        compute_s=_compute_s(job, layout, steps) if is_trusted and not is_slowed else None,
        is_trusted=is_trusted,
    )


def _problem(job: Job, run: Recorder, steps: Sequence[Step], peak: Peak) -> str | None:
    """Why its peak is missing or cannot be believed, if that is so."""
    if not run.statuses:
        return "it ran over trial.startup_timeout or trial.step_timeout"
    if status := run.statuses[0]:
        return run.classifier.reason(0, f"it ended with status {status}")
    sizes = [fact.value for fact in run.found(Fact) if fact.column == "gpus"]
    if sizes and sizes[-1] != job.gpus:
        return f"it trained as one of {sizes[-1]} ranks, not of {job.gpus}"
    # Optimizer state appears with the first step.
    if len(steps) < 2 and rehearsing(job.spec).every_rank_logs:
        return run.classifier.with_last_words(0, "it ended before its second step")
    return None if peak.alloc_mib else "it reported no peak"


def _ran_out(job: Job, run: Recorder) -> bool:
    """True if an allocator said that the device was full, and the request was a sane one."""
    found = run.classifier.root_cause
    if found is None or found.pattern.is_suspected:
        return False
    is_capped = job.device == "cpu" and job.memory_mib  # the cap is then the device's memory
    asked = _REQUEST.search(found.line)
    size = float(asked[1]) * 1024 ** _UNITS.index(asked[2]) if asked else 0
    full = Outcome.OOM_HOST if is_capped else Outcome.OOM_DEVICE
    return found.pattern.outcome is full and size < _GARBAGE_BYTES


def _compute_s(job: Job, layout: Layout, steps: Sequence[Step]) -> float | None:
    """A whole step's seconds, if the steps after the warm-up give them."""
    times, whole = defaultdict(list), layout.micro_batches
    for step in steps[warmup_steps(job.spec, layout) :]:
        times[step.micro_batches or whole].append(step.step_s)
    by_count = sorted((count, statistics.median(each)) for count, each in times.items())
    if len(by_count) > 1:
        return extrapolated_s(by_count[0], by_count[-1], whole)
    return statistics.median(times[whole]) if whole in times else None
