"""Finds the root cause of a failed run among its ranks' lines.

When one rank fails the others fail too, with errors about the lost peer. So error patterns are
ranked, and the earliest line that matches the highest-ranked pattern is the cause.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

from tuner.logs.error_patterns import CHECKING_FRAME, ERROR_PATTERNS, HARMLESS, ErrorPattern
from tuner.records import Outcome

_LONGEST_EVIDENCE = 400
_LONGEST_READ = 2000  # characters read at each end of a long line
_PATTERNS = [re.compile(error.pattern) for error in ERROR_PATTERNS]
_HARMLESS = re.compile(HARMLESS)
_CHECKING_FRAME = re.compile(CHECKING_FRAME)
_REJECTION = re.compile(r"\b(Assertion|Value|NotImplemented|Runtime)Error\b")
_INVALID = [error.outcome for error in ERROR_PATTERNS].index(Outcome.INVALID_CONFIG)
_NUMBER = re.compile(r"(?<!\d)(?!(?:9|137|1EB)\b)\d+")  # except those that a pattern names


@dataclass(frozen=True)
class RootCause:
    """The log line that best explains a failure, the rank that printed it, and its pattern."""

    pattern: ErrorPattern
    rank: int
    line: str


class Classifier:
    """Takes log lines as they come, and keeps the likeliest cause of failure in `root_cause`."""

    def __init__(self) -> None:
        self.root_cause: RootCause | None = None
        self.witnesses: set[int] = set()  # the ranks that printed any known error
        self._best_index = len(ERROR_PATTERNS)  # the index of the best match; lower is stronger
        self._ignoring: set[int] = set()  # ranks whose next error is one that Python ignored
        self._checking: set[int] = set()  # ranks whose last frame was a check of the settings

    def feed(self, rank: int, line: str) -> None:
        """Takes one line of a rank's output, and keeps it if it is the best evidence so far."""
        if len(line) > 2 * _LONGEST_READ:
            line = f"{line[:_LONGEST_READ]} ... {line[-_LONGEST_READ:]}"
        if "Exception ignored" in line:
            self._ignoring.add(rank)
            return
        if "During handling of the above exception" in line:
            self._forget_handled(rank)
        if 'File "' in line:
            (self._checking.add if _CHECKING_FRAME.search(line) else self._checking.discard)(rank)
        index = _first_match(_NUMBER.sub("0", line))
        if index is None or _HARMLESS.search(line):
            return
        if rank in self._ignoring and "Error" in line:
            self._ignoring.remove(rank)
            return
        self.witnesses.add(rank)
        if rank in self._checking and _REJECTION.search(line):
            index = min(index, _INVALID)
        if index < self._best_index:
            match = _PATTERNS[index].search(line)
            start = max(0, match.end() - _LONGEST_EVIDENCE) if match else 0
            excerpt = line[start:].strip()[: 2 * _LONGEST_EVIDENCE]
            self.root_cause = RootCause(ERROR_PATTERNS[index], rank, excerpt)
            self._best_index = index

    def _forget_handled(self, rank: int) -> None:
        """Lets the next error replace an unknown one that the rank caught and handled."""
        cause = self.root_cause
        if cause and cause.rank == rank and cause.pattern.outcome is Outcome.UNKNOWN:
            self._best_index += 1


@lru_cache(maxsize=4096)
def _first_match(line: str) -> int | None:
    """Returns the index of the first error pattern that matches the line, if any.

    The cache works because most lines of a log repeat once their numbers are masked.
    """
    return next((n for n, pattern in enumerate(_PATTERNS) if pattern.search(line)), None)
