"""The probe's reports, read together with the same rank's log."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from tuner.logs.own import OwnLog
from tuner.logs.readings import JobReport, Reader, Reading

Report = Mapping[str, Any]  # its `event` says which kind
_TIMING = ("start", "step")


def as_line(report: Report) -> str | None:
    """The report as a line for the saved log, if `tune import` needs it there."""
    return f"[tune] {json.dumps(report)}" if report["event"] in (*_TIMING, "short_step") else None


class ProbedLog(Reader):
    """A rank's readings. They come from the trainer's log unless the probe times the steps."""

    def __init__(self, log: Reader) -> None:
        self._log, self._own, self._is_timed = log, OwnLog(), False

    def read(self, line: str) -> Iterable[Reading]:
        return () if self._is_timed else self._log.read(line)

    def take(self, report: Report) -> Iterable[Reading]:
        """Returns the readings that a report gives."""
        if report["event"] == "job":
            return [JobReport(report)]
        self._is_timed |= report["event"] in _TIMING
        return (self._own if self._is_timed else self._log).read(as_line(report) or "")
