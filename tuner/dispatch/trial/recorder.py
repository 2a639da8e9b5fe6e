"""A supervisor for launches that are no trials, whose results are read once they have ended."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from tuner.dispatch.gang import Gang, T
from tuner.dispatch.node.messages import NodeMessage, Reported
from tuner.dispatch.trial.supervise import Supervisor
from tuner.dispatch.trial.trial_logs import TrialLogs
from tuner.errors import InputError
from tuner.logs.errors.patterns import UNEXPLAINED
from tuner.logs.own import OwnLog
from tuner.logs.readings import Reader, Reading
from tuner.logs.reports import Report
from tuner.records import Outcome
from tuner.spec.schema import TrialLimits


class RunError(InputError):
    """A launch failed. Its outcome is the one that a trial would get."""

    def __init__(self, outcome: Outcome, cause: str) -> None:
        super().__init__(cause)
        self.outcome = outcome


class Recorder(Supervisor):
    """Keeps each rank's readings and the probe's reports."""

    def __init__(
        self,
        gang: Gang,
        limits: TrialLimits,
        new_reader: Callable[[], Reader] = OwnLog,
        logs: TrialLogs | None = None,
    ) -> None:
        super().__init__(gang, new_reader, limits, logs, self._keep)
        self.readings = defaultdict[int, list[Reading]](list)
        self.reports = defaultdict[int, list[Report]](list)

    def found(self, kind: type[T], rank: int = 0) -> list[T]:
        """Returns a rank's readings of this kind, in their order."""
        return [each for each in self.readings[rank] if isinstance(each, kind)]

    def take(self, message: NodeMessage) -> None:
        if isinstance(message, Reported):
            self.reports[message.rank].append(message.report)
        super().take(message)

    def finish(self, overdue: str | None) -> None:
        """Also adds the rank's last line to a failure that no known error explains."""
        super().finish(overdue)
        found, failure = self.classifier.root_cause, self.failure
        is_unexplained = found is None or found.pattern is UNEXPLAINED
        if failure and failure.outcome is Outcome.UNKNOWN and is_unexplained:
            cause = self.classifier.with_last_words(failure.rank, failure.cause)
            self.failure = replace(failure, cause=cause)

    def _keep(self, rank: int, reading: Reading) -> None:
        self.readings[rank].append(reading)
