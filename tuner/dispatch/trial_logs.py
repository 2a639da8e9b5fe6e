"""The ranks' logs in a trial's folder. Of a very long one, the start and the end are kept."""

from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

_HEAD_BYTES = 8 * 2**20
_TAIL_BYTES = 2**18


def log_name(rank: int) -> str:
    return f"rank{rank}.log"


class TrialLogs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sizes: Counter[int] = Counter()
        self._tails: defaultdict[int, bytes] = defaultdict(bytes)
        self._append(0, b"")

    def write(self, rank: int, data: bytes) -> None:
        room = max(0, _HEAD_BYTES - self._sizes[rank])
        self._sizes[rank] += len(data)
        if room:
            self._append(rank, data[:room])
        if len(data) > room:
            self._tails[rank] = (self._tails[rank] + data[room:])[-_TAIL_BYTES:]

    def close(self, also: int) -> None:
        """`also` is a rank that gets a file even if it printed nothing."""
        self._append(also, b"")
        for rank, tail in self._tails.items():
            gap = self._sizes[rank] - _HEAD_BYTES - len(tail)
            self._append(rank, (f"\n[{gap} bytes left out]\n".encode() if gap else b"") + tail)

    def _append(self, rank: int, data: bytes) -> None:
        # A full disk must not cost the trial. It stops the study before the next one.
        with suppress(OSError), (self._folder / log_name(rank)).open("ab") as log:
            log.write(data)
