"""A rank's output on its node, without secrets. It goes to a file, so that the rank never waits."""

import ctypes
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from tuner.dispatch.node.messages import Output
from tuner.trainers.secrets import SHORTEST, in_base64, pattern_of, plain_part

CHUNK_BYTES = 2**18
_CALM_BYTES = 2**21  # a longer log is a flood, and is thinned
_LONGEST_BACKLOG = 2**30
_REPEATS = 1000  # of a kind of line; more than any trial has steps
_KINDS = 100_000
_PUNCH_HOLE = 3  # FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE, from linux/falloc.h
_LIBC = ctypes.CDLL(None)


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        values = dict.fromkeys(form for secret in secrets for form in _forms(secret))
        # Looking for the plain part first keeps a flood of output cheap.
        self._patterns = [(plain_part(value).encode(), pattern_of(value)) for value in values]

    def redacted(self, data: bytes) -> bytes:
        for plain, pattern in self._patterns:
            if plain in data:
                data = re.sub(os.fsencode(pattern), b"***", data)
        return data

    def cut_near(self, data: bytes, place: int) -> int:
        """`place`, or the end of the secret that lies across it."""
        patterns = (os.fsencode(pattern) for plain, pattern in self._patterns if plain in data)
        spans = (match.span() for pattern in patterns for match in re.finditer(pattern, data))
        return max((end for start, end in spans if start < place < end), default=place)


def _forms(secret: str) -> Iterator[str]:
    yield secret
    # Output is read by the line, so a key of many lines is never seen whole.
    yield from (line for line in map(str.strip, secret.splitlines()) if len(line) >= SHORTEST)
    yield from in_base64(secret)


class RankLog:
    def __init__(self, rank: int, folder: Path, redactor: Redactor) -> None:
        self.rank = rank
        self.descriptor = os.open(folder / f"{rank}.log", os.O_RDWR | os.O_CREAT | os.O_APPEND)
        self._redactor = redactor
        self._read = 0
        self._kinds: Counter[int] = Counter()

    @property
    def backlog(self) -> int:
        return os.fstat(self.descriptor).st_size - self._read

    def news(self, *, is_last: bool = False, most: int = _LONGEST_BACKLOG) -> Output | None:
        """The next chunk. All but the last `most` bytes are left out."""
        skipped = max(0, self.backlog - most)
        data = os.pread(self.descriptor, CHUNK_BYTES, self._read + skipped)
        # Whole lines, so that no secret is cut in two and missed.
        whole = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if (whole or not is_last) and (whole or len(data) < CHUNK_BYTES):
            data = data[:whole]
        elif len(data) == CHUNK_BYTES:  # a line that has to be cut
            data = os.pread(self.descriptor, 2 * CHUNK_BYTES, self._read + skipped)
            data = data[: self._redactor.cut_near(data, CHUNK_BYTES // 2)]
        self._read += skipped + len(data)
        if skipped:
            data = f"\n[{skipped} bytes left out]\n".encode() + data.partition(b"\n")[2]
        if data and self._read > _CALM_BYTES:
            data = self._thinned(data)
            span = ctypes.c_int64(0), ctypes.c_int64(self._read)
            _LIBC.fallocate(self.descriptor, _PUNCH_HOLE, *span)  # or it would fill the disk
        return Output(self.rank, self._redactor.redacted(data)) if data else None

    def _thinned(self, data: bytes) -> bytes:
        """Without the lines that have come very often, but for their numbers."""
        if len(self._kinds) > _KINDS:
            self._kinds.clear()
        kept = []
        for line in data.splitlines(keepends=True):
            kind = hash(line.translate(None, b"0123456789.-+ "))
            seen = self._kinds[kind] = self._kinds[kind] + 1
            if seen <= _REPEATS:
                kept.append(line)
            if seen == _REPEATS:
                kept.append(b"[more lines like that one are left out]\n")
        return b"".join(kept)
