"""A rank's output on its node, without secrets. It goes to a file, so that the rank never waits."""

import ctypes
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from tuner.command.secrets import SHORTEST, in_base64, pattern_of, plain_part
from tuner.dispatch.node.messages import Output, Reported

CHUNK_BYTES = 2**18
_FLOOD_BYTES = 2**21  # a longer log is a flood, and is thinned
_LONGEST_BACKLOG = 2**30
_MOST_REPEATS = 1000  # of one line, ignoring digits; more than any trial has steps
_MOST_KINDS = 100_000  # of lines whose repeats are counted
_PUNCH_HOLE = 3  # FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE, from linux/falloc.h
_LIBC = ctypes.CDLL(None)


class Redactor:
    """Hides secrets in a rank's output."""

    def __init__(self, secrets: Iterable[str]) -> None:
        values = dict.fromkeys(form for secret in secrets for form in _printed_forms(secret))
        # Looking for the plain part first keeps a flood of output cheap.
        self._patterns = [(plain_part(value).encode(), pattern_of(value)) for value in values]

    def redacted(self, data: bytes) -> bytes:
        """Returns `data` with every secret replaced by `***`."""
        for plain, pattern in self._patterns:
            if plain in data:
                data = re.sub(os.fsencode(pattern), b"***", data)
        return data

    def cut_near(self, data: bytes, offset: int) -> int:
        """Returns an offset to cut `data` at: `offset`, or the end of a secret that spans it."""
        patterns = (os.fsencode(pattern) for plain, pattern in self._patterns if plain in data)
        spans = (match.span() for pattern in patterns for match in re.finditer(pattern, data))
        return max((end for start, end in spans if start < offset < end), default=offset)


def _printed_forms(secret: str) -> Iterator[str]:
    """Yields the forms in which a secret may be printed: whole, line by line, and in base64."""
    yield secret
    # Output is read by the line, so a key of many lines is never seen whole.
    yield from (line for line in map(str.strip, secret.splitlines()) if len(line) >= SHORTEST)
    yield from in_base64(secret)


def channel_of(rank: int, folder: Path) -> Path:
    """The file to which the probe in a rank appends its reports."""
    return folder / f"{rank}.reports"


class RankLog:
    """The files that a rank writes its output and its probe's reports to, read back in parts."""

    def __init__(self, rank: int, folder: Path, redactor: Redactor) -> None:
        self.rank = rank
        self.descriptor = os.open(folder / f"{rank}.log", os.O_RDWR | os.O_CREAT | os.O_APPEND)
        self.channel = channel_of(rank, folder)
        self.channel.touch()
        self._reports = self.channel.open("rb")
        self._redactor = redactor
        self._offset = 0
        self._line_counts: Counter[int] = Counter()

    @property
    def backlog(self) -> int:
        """The number of bytes written but not yet read."""
        return os.fstat(self.descriptor).st_size - self._offset

    def read_reports(self) -> Iterator[Reported]:
        """Yields the reports that are new and whole."""
        while (line := self._reports.readline()).endswith(b"\n"):
            with suppress(ValueError):  # torn by a full disk
                yield Reported(self.rank, json.loads(line))
        self._reports.seek(-len(line), os.SEEK_CUR)

    def close(self) -> None:
        """Closes both files."""
        os.close(self.descriptor)
        self._reports.close()

    def read_chunk(
        self, *, is_last: bool = False, most_bytes: int = _LONGEST_BACKLOG
    ) -> Output | None:
        """Returns the next chunk of output, redacted, or None if there is nothing to send.

        If more than `most_bytes` are unread, it skips ahead to the last `most_bytes`. `is_last`
        says that the rank has ended, so an unfinished line is sent too.
        """
        skipped = max(0, self.backlog - most_bytes)
        data = os.pread(self.descriptor, CHUNK_BYTES, self._offset + skipped)
        # Whole lines, so that no secret is cut in two and missed.
        whole = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if whole or (not is_last and len(data) < CHUNK_BYTES):
            data = data[:whole]
        elif len(data) == CHUNK_BYTES:  # a line that has to be cut
            data = os.pread(self.descriptor, 2 * CHUNK_BYTES, self._offset + skipped)
            data = data[: self._redactor.cut_near(data, CHUNK_BYTES // 2)]
        self._offset += skipped + len(data)
        if skipped:
            data = f"\n[{skipped} bytes left out]\n".encode() + data.partition(b"\n")[2]
        if data and self._offset > _FLOOD_BYTES:
            data = self._drop_repeats(data)
            span = ctypes.c_int64(0), ctypes.c_int64(self._offset)
            _LIBC.fallocate(self.descriptor, _PUNCH_HOLE, *span)  # or it would fill the disk
        return Output(self.rank, self._redactor.redacted(data)) if data else None

    def _drop_repeats(self, data: bytes) -> bytes:
        """Drops lines repeated over 1,000 times, ignoring digits."""
        if len(self._line_counts) > _MOST_KINDS:
            self._line_counts.clear()
        kept = []
        for line in data.splitlines(keepends=True):
            kind = hash(line.translate(None, b"0123456789.-+ "))
            seen = self._line_counts[kind] = self._line_counts[kind] + 1
            if seen <= _MOST_REPEATS:
                kept.append(line)
            if seen == _MOST_REPEATS:
                kept.append(b"[more lines like that one are left out]\n")
        return b"".join(kept)
