"""The root cause of a failed run, found among its ranks' lines.

When one rank fails the others fail too, with errors about the lost peer. So signs are ranked,
and the earliest line with the strongest sign is the cause.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

from tuner.logs.error_patterns import ERROR_PATTERNS, HARMLESS, ErrorPattern
from tuner.records import Outcome

_LONGEST_EVIDENCE = 400
_LONGEST_READ = 2000  # of a line, at each end
_PATTERNS = [re.compile(sign.pattern) for sign in ERROR_PATTERNS]
_HARMLESS = re.compile(HARMLESS)
_NUMBER = re.compile(r"(?<!\d)(?!(?:9|137|1EB)\b)\d+")  # but for those that a sign names


@dataclass(frozen=True)
class RootCause:
    sign: ErrorPattern
    rank: int
    line: str


class Classifier:
    """Takes lines as they come, and keeps only the best."""

    def __init__(self) -> None:
        self.evidence: RootCause | None = None
        self.witnesses: set[int] = set()  # the ranks that showed any sign
        self._strength = len(ERROR_PATTERNS)
        self._ignoring: set[int] = set()  # ranks whose next error ended nothing

    def feed(self, rank: int, line: str) -> None:
        if len(line) > 2 * _LONGEST_READ:
            line = f"{line[:_LONGEST_READ]} ... {line[-_LONGEST_READ:]}"
        if "Exception ignored" in line:
            self._ignoring.add(rank)
            return
        if "During handling of the above exception" in line:
            self._forget_handled(rank)
        strength = _strength_of(_NUMBER.sub("0", line))
        if strength is None or _HARMLESS.search(line):
            return
        if rank in self._ignoring and "Error" in line:
            self._ignoring.remove(rank)
            return
        self.witnesses.add(rank)
        if strength < self._strength:
            match = _PATTERNS[strength].search(line)
            start = max(0, match.end() - _LONGEST_EVIDENCE) if match else 0
            excerpt = line[start:].strip()[: 2 * _LONGEST_EVIDENCE]
            self.evidence = RootCause(ERROR_PATTERNS[strength], rank, excerpt)
            self._strength = strength

    def _forget_handled(self, rank: int) -> None:
        """Code that catches an error and tries another way fails by what comes next."""
        found = self.evidence
        if found and found.rank == rank and found.sign.outcome is Outcome.UNKNOWN:
            self._strength += 1


@lru_cache(maxsize=4096)
def _strength_of(line: str) -> int | None:
    """Without their numbers, most of a log's lines have been seen before."""
    return next((n for n, pattern in enumerate(_PATTERNS) if pattern.search(line)), None)
