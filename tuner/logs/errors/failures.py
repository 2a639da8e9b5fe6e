"""Finds the root cause of a failed run among its ranks' lines.

When one rank fails the others fail too, with errors about the lost peer. So error patterns are
ranked, and the earliest line that matches the highest-ranked pattern is the cause.
"""

import re
from collections import Counter, defaultdict, deque
from functools import cache, lru_cache
from itertools import count
from typing import NamedTuple

from tuner.logs.divergence import Divergence, may_diverge, may_have_figure
from tuner.logs.errors.keywords import KeywordIndex, shape_of
from tuner.logs.errors.patterns import (
    DIVERGED,
    ERROR_PATTERNS,
    NETWORK_FAILED,
    QUOTATIONS,
    REFUSED,
    UNEXPLAINED,
    WARNINGS,
    ErrorPattern,
)
from tuner.logs.errors.refusals import CHECKING_FRAMES
from tuner.records import Outcome

_LONGEST_EVIDENCE = 400
_LONGEST_READ = 2000  # characters read at each end of a long line
_STEPS_TO_SURVIVE = 3
_LAST_LINES = 20  # enough to see past the warnings of a process as it exits
_MESSAGES = [(n, text) for n, error in enumerate(ERROR_PATTERNS) for text in error.messages]
_WARNING, _QUOTATION, _CHECKING_FRAME = (
    re.compile("|".join(each)) for each in (WARNINGS, QUOTATIONS, CHECKING_FRAMES)
)
_TRACEBACK = re.compile(rb'file "|exception ignored|logging error|during handling of')
_REJECTION = re.compile(r"\b(Assertion|Value|NotImplemented|Runtime)Error\b")
_REFUSED, _DIVERGED, _NETWORK_FAILED, _UNEXPLAINED = map(
    ERROR_PATTERNS.index, (REFUSED, DIVERGED, NETWORK_FAILED, UNEXPLAINED)
)
_FINDINGS = (Outcome.OOM_DEVICE, Outcome.OOM_HOST)  # they stand, whatever the run did next


class RootCause(NamedTuple):
    """A line that may explain a failure, and its rank. Of several, the least is the likeliest."""

    position: int  # of its pattern in `ERROR_PATTERNS`
    order: int  # in which the lines came
    rank: int
    line: str

    @property
    def pattern(self) -> ErrorPattern:
        """The kind of error that the line shows."""
        return ERROR_PATTERNS[self.position]


class _Signs(NamedTuple):
    """What a line may be, to judge by its shape."""

    messages: list[int]  # positions in `_MESSAGES`
    is_traceback: bool
    may_diverge: bool
    may_have_figure: bool


class Classifier:
    """Takes log lines as they come, and gives the likeliest cause of failure as `root_cause`."""

    def __init__(self) -> None:
        self._ranks = defaultdict[int, _RankLog](_RankLog)
        self._order = count(1)

    def feed(self, rank: int, line: str) -> None:
        """Takes one line of a rank's output."""
        if len(line) > 2 * _LONGEST_READ:
            line = f"{line[:_LONGEST_READ]} ... {line[-_LONGEST_READ:]}"
        log, signs = self._ranks[rank], _signs(shape_of(line))
        log.last.append(line)
        if signs.is_traceback:
            log.read_traceback(line)
        if signs.messages:
            log.read_error(rank, next(self._order), line, signs.messages)
        if signs.may_diverge or (signs.may_have_figure and log.may_recover):
            log.read_step(line)

    @property
    def root_cause(self) -> RootCause | None:
        """The best evidence of a failure so far, if there is any."""
        found = min(self._evidence(), default=None)
        if found and found.position >= _NETWORK_FAILED:
            # Those explain nothing. Steps may follow a fatal error if they waited in a buffer.
            return min([found, *(log.survived for log in self._ranks.values() if log.survived)])
        return found

    def with_last_words(self, rank: int, ending: str) -> str:
        """Adds the rank's last line to `ending`, since no pattern knows a script's own refusal."""
        last = self._ranks[rank].last
        said = [line for line in last if line.strip() and not _WARNING.search(line)]
        return f"{ending}, after printing `{_excerpt(said[-1], 0)}`" if said else ending

    def reason(self, rank: int, ending: str) -> str:
        """The root cause's line if it explains anything; else `ending` and the rank's last line."""
        found = self.root_cause
        if found and found.pattern is not UNEXPLAINED:
            return found.line
        return self.with_last_words(rank, ending)

    @property
    def witnesses(self) -> set[int]:
        """The ranks that have said why they failed."""
        return {found.rank for found in self._evidence() if found.position != _UNEXPLAINED}

    def _evidence(self) -> list[RootCause]:
        return [found for rank, log in self._ranks.items() for found in log.evidence(rank)]


class _RankLog:
    """The evidence in one rank's lines."""

    def __init__(self) -> None:
        self.last = deque[str](maxlen=_LAST_LINES)
        self.survived: RootCause | None = None  # the last error after which it went on training
        self._is_checking = False  # its last frame was a check of the settings
        self._best: RootCause | None = None
        self._divergence = Divergence()
        self._steps = Counter[bytes]()  # the lines with a loss since its last error, by shape
        self._is_ignoring = False  # its next error is one that Python ignored
        self._is_handled = False  # its unknown error was caught, and another raised in its place
        self._is_over = False  # a launcher or a scheduler has said so
        self._is_killed = False  # by its scheduler

    def evidence(self, rank: int) -> list[RootCause]:
        """Returns its strongest error and its divergence, as far as it has them."""
        line = self._divergence.evidence
        diverged = [RootCause(_DIVERGED, 0, rank, _excerpt(line, 0))] if line else []
        return [self._best, *diverged] if self._best else diverged

    @property
    def may_recover(self) -> bool:
        """True if good steps would change its evidence."""
        return self._divergence.is_pending or self._may_survive

    @property
    def _may_survive(self) -> bool:
        if self._best is None or self._is_over:
            return False
        return self._best.pattern.outcome not in _FINDINGS or self._best.pattern.is_suspected

    def read_step(self, line: str) -> None:
        """Takes a line that may report a step. An error that training outlives is no cause."""
        if _QUOTATION.search(line) or not (self._divergence.feed(line) and self._may_survive):
            return
        # A tracker's summary after a crash has losses too, but its lines are not alike.
        shape = shape_of(line).replace(b" ", b"")
        self._steps[shape] += 1
        if self._steps[shape] >= _STEPS_TO_SURVIVE:
            self.survived, self._best = self._best, None

    def read_traceback(self, line: str) -> None:
        """Takes a line that may say where the next error is raised, or what became of it."""
        if 'File "' in line:
            self._is_checking = bool(_CHECKING_FRAME.search(line))
        elif "Exception ignored" in line or "--- Logging error ---" in line:
            self._is_ignoring = True
        elif "During handling of the above exception" in line:
            self._is_handled = bool(self._best and self._best.pattern.outcome is Outcome.UNKNOWN)

    def read_error(self, rank: int, order: int, line: str, messages: list[int]) -> None:
        """Takes a line that may match those messages, and keeps it if it is the strongest yet."""
        if not (found := _first_match(line, messages)):
            return
        position, end = found
        pattern = ERROR_PATTERNS[position]
        if self._is_ignoring and ("Error" in line or "Traceback" in line):
            self._is_ignoring = "Traceback" in line
            return
        if self._is_killed and pattern.outcome not in (*_FINDINGS, Outcome.INFRA):
            return
        self._steps.clear()
        self._is_over |= pattern.is_ending
        self._is_killed |= pattern.is_ending and not (pattern.is_secondary or pattern.is_suspected)
        if self._is_checking and _REJECTION.search(line):
            position = min(position, _REFUSED)
        if self._best is None or position < self._best.position + self._is_handled:
            self._best = RootCause(position, order, rank, _excerpt(line, end))
            self._is_handled = False


def _excerpt(line: str, end: int) -> str:
    """Returns the part of a line around `end`."""
    return line[max(0, end - _LONGEST_EVIDENCE) :].strip()[: 2 * _LONGEST_EVIDENCE]


@lru_cache(maxsize=4096)
def _signs(shape: bytes) -> _Signs:
    """Returns what a line of this shape may be. Most lines of a log share a few shapes."""
    messages, is_traceback = _index().candidates(shape), bool(_TRACEBACK.search(shape))
    return _Signs(messages, is_traceback, may_diverge(shape), may_have_figure(shape))


def _first_match(line: str, messages: list[int]) -> tuple[int, int] | None:
    """Returns the position of the first pattern that the line matches, and the end of the match."""
    for position, text in map(_MESSAGES.__getitem__, messages):
        pattern = ERROR_PATTERNS[position]
        if pattern.context and not _compiled(pattern.context).search(line):
            continue
        match = _compiled(text).search(line)
        if match and not (pattern.unless and _compiled(pattern.unless).search(line)):
            is_warning = not pattern.is_logged_as_warning and _WARNING.search(line)
            return None if is_warning or _QUOTATION.search(line) else (position, match.end())
    return None


@cache
def _index() -> KeywordIndex:
    return KeywordIndex([ERROR_PATTERNS[n].context or text for n, text in _MESSAGES])


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE | re.ASCII)
