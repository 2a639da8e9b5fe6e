"""Watching one launch on a gang: its logs, its time limits and how it ends."""

import re
import signal
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from tuner.dispatch.gang import Gang
from tuner.dispatch.messages import Exited, Lost, News, Output
from tuner.records import Outcome
from tuner.spec.schema import TrialLimits
from tuner.trainers.base import Reading, Started, Step, Trainer
from tuner.trainers.failures import Classifier
from tuner.trainers.launch import Launch

_LONGEST_LINE = 2**16
_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")


@dataclass(frozen=True)
class Failure:
    outcome: Outcome
    cause: str
    rank: int  # whose log shows it


def log_name(rank: int) -> str:
    return f"rank{rank}.log"


class Supervisor:
    def __init__(
        self,
        gang: Gang,
        trainer: Trainer,
        limits: TrialLimits,
        folder: Path | None,
        on_reading: Callable[[int, Reading], None],
    ) -> None:
        self._gang, self._trainer, self._limits = gang, trainer, limits
        self._folder, self._on_reading = folder, on_reading
        self._classifier = Classifier()
        self._unfinished_lines: dict[int, bytes] = {}
        self._failed: list[Exited] = []
        self._lost: Lost | None = None
        self._progress_at: float | None = None  # None during start-up

    def run(self, launch: Launch, until: Callable[[], bool] | None = None) -> Failure | None:
        """Returns when no rank is left. The first failing rank ends them all, as does `until`."""
        gang, began = self._gang, time.monotonic()
        self._take(gang.start(launch))
        overdue = None
        while gang.is_running and not (self._failed or overdue):
            self._take(gang.poll())
            if until and until() and not (self._failed or self._lost):
                # Ranks that fail from here on have only lost their peers.
                for item in gang.stop():
                    if isinstance(item, Output):
                        self._write(item)
                return None
            overdue = self._overdue(began) if gang.is_running else None
        self._take(gang.stop())
        for rank, rest in self._unfinished_lines.items():
            self._read(rank, rest)
        return self._failure(overdue)

    def _overdue(self, began: float) -> str | None:
        limits, now = self._limits, time.monotonic()
        if self._progress_at is None:
            if now - began > limits.startup_timeout:
                return f"start-up took over {limits.startup_timeout:g} s (trial.startup_timeout)"
        elif now - self._progress_at > limits.step_timeout:
            return f"no step ended in {limits.step_timeout:g} s (trial.step_timeout)"
        return None

    def _take(self, news: Iterable[News]) -> None:
        for item in news:
            if isinstance(item, Output):
                self._write(item)
                self._read_lines(item)
            elif isinstance(item, Exited) and item.status != 0:
                self._failed.append(item)
            elif isinstance(item, Lost):
                self._lost = self._lost or item

    def _write(self, output: Output) -> None:
        if self._folder is not None:
            with (self._folder / log_name(output.rank)).open("ab") as log:
                log.write(output.data)

    def _read_lines(self, output: Output) -> None:
        *lines, rest = (self._unfinished_lines.get(output.rank, b"") + output.data).split(b"\n")
        self._unfinished_lines[output.rank] = rest[-_LONGEST_LINE:]
        for line in lines:
            self._read(output.rank, line)

    def _read(self, rank: int, raw: bytes) -> None:
        line = _CONTROL.sub("", raw[-_LONGEST_LINE:].decode(errors="replace"))
        reading = self._trainer.read(line)
        if reading is None:
            self._classifier.feed(rank, line)
            return
        if isinstance(reading, Started | Step):
            self._progress_at = time.monotonic()
        self._on_reading(rank, reading)

    def _failure(self, overdue: str | None) -> Failure | None:
        if not (self._failed or self._lost or overdue):
            return None
        evidence = self._classifier.evidence
        killed = next((ended for ended in self._failed if ended.status < 0), None)
        if evidence and not evidence.is_secondary:
            return self._blame(evidence.outcome, evidence.rank, evidence.line)
        if self._lost:
            return Failure(Outcome.INFRA, self._lost.reason, 0)
        if overdue and not self._failed:
            return Failure(Outcome.HANG_TIMEOUT, overdue, 0)
        if killed:
            name = signal.strsignal(-killed.status)
            return self._blame(Outcome.UNKNOWN, killed.rank, f"signal {-killed.status} ({name})")
        # A rank that left without a word explains the peers that only say they lost it.
        silent = [ended for ended in self._failed if ended.rank not in self._classifier.witnesses]
        if evidence and not silent:
            return self._blame(evidence.outcome, evidence.rank, evidence.line)
        return self._blame(Outcome.UNKNOWN, silent[0].rank, f"exit status {silent[0].status}")

    def _blame(self, outcome: Outcome, rank: int, what: str) -> Failure:
        return Failure(outcome, f"rank {rank} on {self._gang.host_of(rank)}: {what}", rank)
