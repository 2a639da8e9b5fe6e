"""The log files of a launch's ranks."""

from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

_HEAD_BYTES = 8 * 2**20
_TAIL_BYTES = 2**18


class TrialLogs:
    """A trial's log files, one for each rank. A long log keeps only its head and its tail.

    `first_rank` is the number in the file name of the launch's rank 0.
    """

    def __init__(self, folder: Path, first_rank: int = 0) -> None:
        self._folder, self._first_rank = folder, first_rank
        self._sizes: Counter[int] = Counter()
        self._tails: defaultdict[int, bytes] = defaultdict(bytes)
        self._append(0, b"")

    def write(self, rank: int, data: bytes) -> None:
        """Appends a rank's output to its file. Past the head's limit, buffers only the tail."""
        room = max(0, _HEAD_BYTES - self._sizes[rank])
        self._sizes[rank] += len(data)
        if room:
            self._append(rank, data[:room])
        if len(data) > room:
            self._tails[rank] = (self._tails[rank] + data[room:])[-_TAIL_BYTES:]

    def close(self, cited_rank: int) -> None:
        """Writes the buffered tails. `cited_rank` gets a file even if it printed nothing."""
        self._append(cited_rank, b"")
        for rank, tail in self._tails.items():
            gap = self._sizes[rank] - _HEAD_BYTES - len(tail)
            self._append(rank, (f"\n[{gap} bytes left out]\n".encode() if gap else b"") + tail)

    def _append(self, rank: int, data: bytes) -> None:
        # A full disk must not cost the trial. It stops the study before the next one.
        path = self._folder / log_name(self._first_rank + rank)
        with suppress(OSError), path.open("ab") as log:
            log.write(data)


def log_name(rank: int) -> str:
    """Returns the name of a rank's log file in the trial's folder."""
    return f"rank{rank}.log"
