"""The root cause of a failed run, found among its ranks' lines.

When one rank fails the others fail too, with errors about the lost peer. So signs are ranked,
and the earliest line with the strongest sign is the cause.
"""

import re
from dataclasses import dataclass

from tuner.records import Outcome

_LONGEST_EVIDENCE = 400


@dataclass(frozen=True)
class Evidence:
    outcome: Outcome
    rank: int
    line: str
    is_secondary: bool  # what a rank says when it is another that failed


@dataclass(frozen=True)
class _Sign:
    outcome: Outcome
    pattern: str
    is_secondary: bool = False


_PEER_LOST = (
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|ncclRemoteError"
    r"|remote process exited|Failed to recv, got 0 bytes"
)
_TIMED_OUT = r"Watchdog caught collective operation timeout|Timed out (after|waiting)"
_SIGNS = (  # strongest first
    _Sign(
        Outcome.OOM_DEVICE,
        # After a collective has failed, sizes read from its buffers are garbage: "more than 1EB".
        r"CUDA out of memory(?!.*more than 1EB)|CUDA error: out of memory"
        r"|CU(BLAS|DNN)_STATUS_ALLOC_FAILED|Cuda failure (2 )?'out of memory'",
    ),
    _Sign(
        Outcome.OOM_HOST,
        r"DefaultCPUAllocator: (can't allocate|not enough) memory|^(\S+ )?MemoryError\b"
        r"|std::bad_alloc|Cannot allocate memory|cannot allocate memory for thread-local data",
    ),
    _Sign(Outcome.INFRA, r"uncorrectable (ECC|NVLink) error|EADDRINUSE|No space left on device"),
    _Sign(Outcome.NUMERIC, r"FloatingPointError: |loss scale already at minimum"),
    _Sign(Outcome.INVALID_CONFIG, r"invalid layout: "),
    _Sign(
        Outcome.USER_ERROR,
        r"ModuleNotFoundError: |: No module named |python -m trials: error: "
        r"|Type (fp|bf)16 is not supported on your device|^cannot run ",
    ),
    _Sign(
        Outcome.UNKNOWN,
        rf"^(\S+ )?[\w.]*(Error|Exception)\b(?!.*({_PEER_LOST}|{_TIMED_OUT}|NCCL error))(:|$)"
        r"|^\s*what\(\):",
    ),
    _Sign(Outcome.HANG_TIMEOUT, _TIMED_OUT, is_secondary=True),
    _Sign(Outcome.INFRA, rf"{_PEER_LOST}|NCCL error", is_secondary=True),
)
_PATTERNS = [re.compile(sign.pattern) for sign in _SIGNS]
_WARNING = re.compile(r"\[W\d{3,4} |\bWARNING\b|\w+Warning: ")


class Classifier:
    """Takes lines as they come, and keeps only the best."""

    def __init__(self) -> None:
        self.evidence: Evidence | None = None
        self.witnesses: set[int] = set()  # the ranks that showed any sign
        self._strength = len(_SIGNS)

    def feed(self, rank: int, line: str) -> None:
        strength = next((n for n, pattern in enumerate(_PATTERNS) if pattern.search(line)), None)
        if strength is None or _WARNING.search(line):
            return
        self.witnesses.add(rank)
        if strength < self._strength:
            sign, text = _SIGNS[strength], line.strip()[:_LONGEST_EVIDENCE]
            self.evidence = Evidence(sign.outcome, rank, text, sign.is_secondary)
            self._strength = strength
