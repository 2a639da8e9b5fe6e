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
from tuner.dispatch.gang import Gang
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
        self.statuses: dict[int, int] = {}  # of the ranks that ended by themselves, in that order
        self.lost: Lost | None = None
        self.failure: Failure | None = None
        self._old_lock: OldLock | None = None
        self._held: list[Held] = []
        self._began = time.monotonic()
        self._progress_at: float | None = None  # None during start-up
        self._until: Callable[[], bool] | None = None
        self._has_enough = False

    def run(self, launch: Launch, until: Callable[[], bool] | None = None) -> Failure | None:
        """Runs the launch until no rank is left, and returns its failure, if any. Call it once.

        All ranks are stopped when one fails, a timeout passes or `until` returns True, which is no
        failure.
        """
        self._until = until
        follow(self._gang, [self], launch)
        return self.failure

    def should_stop(self) -> bool:
        """Returns True once a rank has failed, a timeout has passed or the caller has enough."""
        if any(self.statuses.values()):
            return True
        self._has_enough = bool(self._until and self._until())
        return self._has_enough or bool(self.overdue)

    @property
    def overdue(self) -> str | None:
        """Describes the timeout that has passed, if any."""
        limits, now = self._limits, time.monotonic()
        if self._progress_at is None:
            if now - self._began > limits.startup_timeout:
                return f"start-up took over {limits.startup_timeout:g} s (trial.startup_timeout)"
        elif now - self._progress_at > limits.step_timeout:
            return f"no step ended in {limits.step_timeout:g} s (trial.step_timeout)"
        return None

    def take(self, message: NodeMessage) -> None:
        """Logs and parses the ranks' output, and records ranks that end and nodes that are lost."""
        if isinstance(message, Output):
            self._write(message)
        # Ranks that fail from here on have only lost their peers. A slow one's report still counts.
        is_on_the_job = isinstance(message, Reported) and message.report["event"] == "job"
        if self._has_enough and not is_on_the_job:
            return
        match message:
            case Output(rank, data):
                self._read(rank, self._lines[rank].feed(data))
            case Reported(rank, report):
                if line := as_line(report):
                    self._write(Output(rank, f"\n{line}\n".encode()))
                self._pass_on(rank, self._readers[rank].take(report))
            case Sampled(peak_mib):
                self._on_reading(0, SampledPeak(reserved_mib=peak_mib))
            case Exited(rank, status):
                self.statuses[rank] = status
            case Lost():
                self.lost = self.lost or message
            case OldLock():
                self._old_lock = message
            case Held():
                self._held.append(message)

    def finish(self, overdue: str | None) -> None:
        """Reads the last lines, and sets `failure`. `overdue` is the timeout that ended it."""
        if self._has_enough:
            return
        for rank, lines in self._lines.items():
            self._read(rank, lines.finish())
        self.failure = self._failure(overdue)
        if self.failure and self._held:
            self.failure = _with_the_sandboxs_part(self.failure, self._held)

    def _write(self, output: Output) -> None:
        if self._logs is not None:
            self._logs.write(output.rank, output.data)

    def _read(self, rank: int, lines: Iterable[str]) -> None:
        """Scans a rank's lines for errors and readings."""
        for line in lines:
            self.classifier.feed(rank, line)
            self._pass_on(rank, self._readers[rank].read(line))

    def _pass_on(self, rank: int, readings: Iterable[Reading]) -> None:
        """Passes a rank's readings on. Each step restarts the step timeout."""
        for reading in readings:
            if isinstance(reading, Started | Step):
                self._progress_at = time.monotonic()
            self._on_reading(rank, reading)

    def _failure(self, overdue: str | None) -> Failure | None:
        """Picks the most likely root cause from the logs, the exit statuses and the timeouts.

        `overdue` describes the timeout that passed, if any. Returns None if nothing failed.
        """
        failed = [Exited(rank, status) for rank, status in self.statuses.items() if status]
        if not (failed or self.lost or overdue):
            return None
        evidence = self.classifier.root_cause
        killed = next((ended for ended in failed if ended.status in _KILLED), None)
        if evidence and not evidence.pattern.is_secondary:
            return self.failure_from(evidence)
        if self.lost:
            return Failure(Outcome.INFRA, self.lost.reason, self.lost.rank)
        if ended := next((each for each in failed if each.status in _TERMINATED), None):
            return self._blame(Outcome.INFRA, ended.rank, "something else sent it SIGTERM")
        if overdue and not failed:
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
        silent = [ended for ended in failed if ended.rank not in self.classifier.witnesses]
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


def follow(
    gang: Gang, supervisors: Sequence[Supervisor], launch: Launch, solos: Sequence[Launch] = ()
) -> None:
    """Runs a launch for its one supervisor, or else `solos` side by side, each for its own.

    A solo is rank 0 to its supervisor, and one that fails ends no other.
    """

    def deliver(messages: Iterable[NodeMessage]) -> None:
        for message in messages:
            if solos and isinstance(message, Output | Reported | Exited):
                supervisors[message.rank].take(replace(message, rank=0))
            else:
                for each in supervisors:
                    each.take(message)

    deliver(gang.start(launch, solos))
    overdue = {}
    while gang.is_running:
        if gang.interrupted.is_set():
            gang.release()
            for each in supervisors:
                each.failure = Failure(Outcome.INTERRUPTED, str(INTERRUPTED.cause), 0)
            return
        awaited = [each for each in supervisors if not (solos and each.statuses)]
        if awaited and all(each.should_stop() for each in awaited):
            overdue = {each: each.overdue for each in awaited}
            break
        deliver(gang.poll())
    deliver(gang.stop())
    for each in supervisors:
        each.finish(overdue.get(each))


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
