"""What one rehearsed rank's output says: its peak, its compute time, or why it has neither."""

import re
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable

from tuner.adapters.context import warmup_steps
from tuner.adapters.registry import trainer_of
from tuner.knobs.layout import Layout
from tuner.logs.errors.failures import Classifier
from tuner.logs.lines import Lines
from tuner.logs.readings import Fact, Peak, Reading, Started, Step
from tuner.logs.reports import ProbedLog, Report
from tuner.records import Outcome
from tuner.rehearsal.launches import is_trusted, rehearsing
from tuner.space.shortening import extrapolated_s
from tuner.spec.job import Job
from tuner.store.rehearsals import Rehearsal

_REQUEST = re.compile(r"[Tt]ried to allocate (\d+(?:\.\d+)?) ?(bytes|[KMGTP]iB)")
_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB")
_GARBAGE_BYTES = 2**40  # a size read from a buffer that no peer has filled


class RankReader:
    """Follows one rehearsed rank. Set `status` when it exits."""

    def __init__(self, job: Job, layout: Layout) -> None:
        self._job, self._layout = job, layout
        self._reader, self._lines = ProbedLog(trainer_of(job.spec).reader(job.spec)), Lines()
        self._classifier, self._peak = Classifier(), Peak()
        self._steps: list[Step] = []  # those that were applied
        self._ranks = job.gpus  # as the trainer reports them
        self._due_at = time.monotonic() + job.spec.trial.startup_timeout
        self.status: int | None = None

    @property
    def is_awaited(self) -> bool:
        """True until it has exited, or has run over a trial's timeouts."""
        return self.status is None and time.monotonic() < self._due_at

    def feed(self, data: bytes) -> None:
        """Takes the next chunk of its output."""
        for line in self._lines.feed(data):
            self._classifier.feed(0, line)
            self._note(self._reader.read(line))

    def take(self, report: Report) -> None:
        """Takes the probe's next report."""
        if report["event"] == "peak":
            self._peak = self._peak.highest(Peak(report["alloc_mib"], report["reserved_mib"]))
        self._note(self._reader.take(report))

    def _note(self, readings: Iterable[Reading]) -> None:
        for reading in readings:
            if isinstance(reading, Started | Step):
                self._due_at = time.monotonic() + self._job.spec.trial.step_timeout
            match reading:
                case Peak() if not self._job.spec.trainer:
                    self._peak = self._peak.highest(reading)
                case Step(is_applied=True):
                    self._steps.append(reading)
                case Fact("gpus", int(ranks)):
                    self._ranks = ranks

    def result(self) -> Rehearsal:
        """What the rank has shown, once all of its output is in."""
        self.feed(b"\n")
        is_sure, cause = is_trusted(self._job.spec), self._problem()
        if cause is None:
            return Rehearsal(
                layout=self._layout,
                outcome="ok",
                mem_alloc_mib=self._peak.alloc_mib,
                mem_reserved_mib=self._peak.reserved_mib,
                compute_s=self._compute_s(),
                is_trusted=is_sure,
            )
        if self.status and self._ran_out():
            return Rehearsal(layout=self._layout, outcome="oom", cause=cause, is_trusted=is_sure)
        return Rehearsal(layout=self._layout, outcome="failed", cause=cause, is_trusted=is_sure)

    def _problem(self) -> str | None:
        """Why its peak is missing or cannot be believed, if that is so."""
        if self.status is None:
            return "it ran over trial.startup_timeout or trial.step_timeout"
        if self.status:
            return self._classifier.reason(0, f"it ended with status {self.status}")
        if self._ranks != self._job.gpus:
            return f"it trained as one of {self._ranks} ranks, not of {self._job.gpus}"
        # Optimizer state appears with the first step.
        if len(self._steps) < 2 and rehearsing(self._job.spec).every_rank_logs:
            return self._classifier.with_last_words(0, "it ended before its second step")
        return None if self._peak.alloc_mib else "it reported no peak"

    def _ran_out(self) -> bool:
        """True if an allocator said that the device was full, and the request was a sane one."""
        found, job = self._classifier.root_cause, self._job
        if found is None or found.pattern.is_suspected:
            return False
        is_capped = job.device == "cpu" and job.memory_mib  # the cap is then the device's memory
        asked = _REQUEST.search(found.line)
        size = float(asked[1]) * 1024 ** _UNITS.index(asked[2]) if asked else 0
        full = Outcome.OOM_HOST if is_capped else Outcome.OOM_DEVICE
        return found.pattern.outcome is full and size < _GARBAGE_BYTES

    def _compute_s(self) -> float | None:
        """A whole step's seconds. There are none where the probe counts tensors, which is slow."""
        spec, whole = self._job.spec, self._layout.micro_batches
        if not is_trusted(spec) or (spec.trainer and self._job.device == "cpu"):
            return None
        times = defaultdict(list)
        for step in self._steps[warmup_steps(spec, self._layout) :]:
            times[step.micro_batches or whole].append(step.step_s)
        by_count = sorted((count, statistics.median(each)) for count, each in times.items())
        if len(by_count) > 1:
            return extrapolated_s(by_count[0], by_count[-1], whole)
        return statistics.median(times[whole]) if whole in times else None
