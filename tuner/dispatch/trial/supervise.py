"""Following a launch to its end: its ranks' logs, and the cause of a failure.

A launch is what each rank runs, and a gang is the set of devices that it runs on. A reader parses
one rank's log lines into readings: records such as a step or a memory peak.
"""

import re
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import PurePath

from tuner.command.launch import Launch
from tuner.dispatch.base import Failure
from tuner.dispatch.node.messages import (
    Exited,
    Held,
    Lost,
    NodeMessage,
    OldLock,
    Output,
    Reported,
    Sampled,
)
from tuner.dispatch.ray.gang import Gang
from tuner.dispatch.trial.trial_logs import TrialLogs
from tuner.logs.errors.failures import Classifier, RootCause
from tuner.logs.lines import Lines
from tuner.logs.readings import Reader, Reading, SampledPeak, Started, Step
from tuner.logs.reports import ProbedLog, as_line
from tuner.records import INTERRUPTED, Outcome
from tuner.sandbox.hold import OVERLAY, REFUSAL
from tuner.spec.schema import TrialLimits

_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)  # the second is how a shell passes it on
_TERMINATED = (-signal.SIGTERM, 128 + signal.SIGTERM)


class Supervisor:
    """Follows one launch on a gang: reads its output, enforces timeouts and explains failures.

    The gang must hold its devices. `new_reader` makes a reader for each rank, and `on_reading` gets
    a rank with each of its readings. With `logs` None the output is not saved.
    """

    def __init__(
        self,
        gang: Gang,
        new_reader: Callable[[], Reader],
        limits: TrialLimits,
        logs: TrialLogs | None,
        on_reading: Callable[[int, Reading], None],
    ) -> None:
        self._gang, self._limits = gang, limits
        self._readers = defaultdict[int, ProbedLog](lambda: ProbedLog(new_reader()))
        self._logs, self._on_reading = logs, on_reading
        self.classifier = Classifier()
        self._lines = defaultdict[int, Lines](Lines)
        self._failed: list[Exited] = []
        self._lost: Lost | None = None
        self._old_lock: OldLock | None = None
        self._held: list[Held] = []
        self._progress_at: float | None = None  # None during start-up

    def run(self, launch: Launch, until: Callable[[], bool] | None = None) -> Failure | None:
        """Runs the launch until no rank is left, and returns its failure, if any. Call it once.

        All ranks are stopped when one fails, a timeout passes or `until` returns True, which is no
        failure.
        """
        gang, began = self._gang, time.monotonic()
        self._handle(gang.start(launch))
        overdue = None
        while gang.is_running and not (self._failed or overdue):
            if gang.interrupted.is_set():
                gang.release()
                return Failure(Outcome.INTERRUPTED, str(INTERRUPTED.cause), 0)
            self._handle(gang.poll())
            if until and until() and not (self._failed or self._lost):
                # Ranks that fail from here on have only lost their peers.
                for message in gang.stop():
                    if isinstance(message, Output):
                        self._write(message)
                return None
            overdue = self._overdue(began) if gang.is_running else None
        self._handle(gang.stop())
        for rank, lines in self._lines.items():
            self._read(rank, lines.finish())
        failure = self._failure(overdue)
        return _with_the_sandboxs_part(failure, self._held) if failure and self._held else failure

    def _overdue(self, began: float) -> str | None:
        """Describes the timeout that has passed, if any. `began` is the launch's monotonic time."""
        limits, now = self._limits, time.monotonic()
        if self._progress_at is None:
            if now - began > limits.startup_timeout:
                return f"start-up took over {limits.startup_timeout:g} s (trial.startup_timeout)"
        elif now - self._progress_at > limits.step_timeout:
            return f"no step ended in {limits.step_timeout:g} s (trial.step_timeout)"
        return None

    def _handle(self, messages: Iterable[NodeMessage]) -> None:
        """Logs and parses the ranks' output, and records failed ranks and lost nodes."""
        for message in messages:
            if isinstance(message, Output):
                self._write(message)
                self._read(message.rank, self._lines[message.rank].feed(message.data))
            elif isinstance(message, Reported):
                if line := as_line(message.report):
                    self._write(Output(message.rank, f"\n{line}\n".encode()))
                self._take(message.rank, self._readers[message.rank].take(message.report))
            elif isinstance(message, Sampled):
                self._on_reading(0, SampledPeak(reserved_mib=message.peak_mib))
            elif isinstance(message, Exited) and message.status != 0:
                self._failed.append(message)
            elif isinstance(message, Lost):
                self._lost = self._lost or message
            elif isinstance(message, OldLock):
                self._old_lock = message
            elif isinstance(message, Held):
                self._held.append(message)

    def _write(self, output: Output) -> None:
        if self._logs is not None:
            self._logs.write(output.rank, output.data)

    def _read(self, rank: int, lines: Iterable[str]) -> None:
        """Scans a rank's lines for errors and readings."""
        for line in lines:
            self.classifier.feed(rank, line)
            self._take(rank, self._readers[rank].read(line))

    def _take(self, rank: int, readings: Iterable[Reading]) -> None:
        """Passes a rank's readings on. Each step restarts the step timeout."""
        for reading in readings:
            if isinstance(reading, Started | Step):
                self._progress_at = time.monotonic()
            self._on_reading(rank, reading)

    def _failure(self, overdue: str | None) -> Failure | None:
        """Picks the most likely root cause from the logs, the exit statuses and the timeouts.

        `overdue` describes the timeout that passed, if any. Returns None if nothing failed.
        """
        if not (self._failed or self._lost or overdue):
            return None
        evidence = self.classifier.root_cause
        killed = next((ended for ended in self._failed if ended.status in _KILLED), None)
        if evidence and not evidence.pattern.is_secondary:
            return self.failure_from(evidence)
        if self._lost:
            return Failure(Outcome.INFRA, self._lost.reason, self._lost.rank)
        if ended := next((each for each in self._failed if each.status in _TERMINATED), None):
            return self._blame(Outcome.INFRA, ended.rank, "something else sent it SIGTERM")
        if overdue and not self._failed:
            if self._old_lock and self._progress_at is None:
                what = (
                    f"{overdue}, and torch waits without end for a compile lock such as "
                    f"{self._old_lock.path}. Remove it if no build is running"
                )
                return self._blame(Outcome.USER_ERROR, self._old_lock.rank, what)
            return Failure(Outcome.HANG_TIMEOUT, overdue, 0)
        if killed:
            what = "signal 9, as the kernel sends when the host is out of memory"
            return self._blame(Outcome.OOM_HOST, killed.rank, what, is_suspected=True)
        # A rank that aborts has said why; one that exited silently explains its peers' errors.
        silent = [ended for ended in self._failed if ended.rank not in self.classifier.witnesses]
        if evidence and not silent:
            return self.failure_from(evidence)
        rank, status = silent[0].rank, silent[0].status
        what = (
            f"exit status {status}"
            if status > 0
            else f"signal {-status} ({signal.strsignal(-status)})"
        )
        return self._blame(Outcome.UNKNOWN, rank, what)

    def failure_from(self, evidence: RootCause) -> Failure:
        """Builds the failure that a log line shows, with the fix if one is known."""
        sign = evidence.pattern.in_a_trial
        what = f"{evidence.line.rstrip('.')}. {sign.fix}" if sign.fix else evidence.line
        return self._blame(sign.outcome, evidence.rank, what, sign.is_suspected)

    def _blame(self, outcome: Outcome, rank: int, what: str, is_suspected: bool = False) -> Failure:
        """Builds a failure whose cause is `what`, after the rank and its host."""
        cause = f"rank {rank} on {self._gang.node_of(rank).host}: {what}"
        return Failure(outcome, cause, rank, is_suspected)


def _with_the_sandboxs_part(failure: Failure, nodes: Sequence[Held]) -> Failure:
    """The failure with its fix, if the way that the nodes held their ranks may have caused it."""
    cause = failure.cause.rstrip(".")
    # A file that every node made is not one that a node lacks.
    written = [set(node.written) for node in nodes]
    apart = sorted(set.union(*written) - set.intersection(*written))
    missed = [path for path in apart if PurePath(path).name in re.split(r"[\s/'\"]", cause)]
    if REFUSAL.search(cause):
        fix = "tune's sandbox may have refused that write"
        fix += "" if nodes[0].kind == OVERLAY else ", as this node allows no overlay"
        fix += ". shutil.move can move a folder here" * ("cross-device" in cause)
        fix += ". Point it at {scratch} in trainer.trial_args; or, if trials may really overwrite "
        fix += "what is there, list it in trainer.may_write"
    elif re.search(r"docker (daemon|API)", cause, re.I):
        fix = "The sandbox hides Docker. Run tune inside the container, or pass --no-sandbox"
    elif missed:
        fix = f"Only the node that wrote {missed[0]} sees it. List its folder in trainer.may_write"
    elif apart and failure.outcome is Outcome.HANG_TIMEOUT:
        fix = f"If a node waits for a file of another's, such as {apart[0]}, list its folder in "
        return replace(failure, cause=f"{cause}. {fix}trainer.may_write")
    else:
        return failure
    return replace(failure, outcome=Outcome.USER_ERROR, cause=f"{cause}. {fix}", is_suspected=False)
