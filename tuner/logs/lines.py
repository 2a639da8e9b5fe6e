"""Bytes as lines of plain text, in bounded memory."""

import codecs
import gzip
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from tuner.errors import InputError

_LONGEST = 2**16
_CHUNK_BYTES = 2**16
_BREAK = re.compile(r"[\r\n]+")  # a progress bar ends its lines with a return alone
_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")


class Lines:
    """Decodes a stream of bytes into lines, dropping control codes and the start of huge lines."""

    def __init__(self, encoding: str = "utf-8") -> None:
        self._decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
        self._unfinished = ""

    def feed(self, data: bytes) -> list[str]:
        """Takes the next bytes, and returns the non-empty lines that they complete."""
        *lines, rest = _BREAK.split(self._unfinished + self._decoder.decode(data))
        self._unfinished = rest[-_LONGEST:]
        return [_plain(line[-_LONGEST:]) for line in lines if line]

    def finish(self) -> list[str]:
        """Returns the last line, if the stream ended without a line break."""
        last, self._unfinished = _plain(self._unfinished), ""
        return [last] if last else []


def _plain(line: str) -> str:
    """Removes colour and control codes, and turns no-break spaces into plain ones."""
    return _CONTROL.sub("", line).replace("\N{NO-BREAK SPACE}", " ")  # from a web page


def lines_of(path: Path) -> Iterator[str]:
    """Yields the lines of a log file. `-` is standard input, and a .gz file is unpacked."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name the log files in it.")
    opener = gzip.open if path.suffix == ".gz" else open
    with nullcontext(sys.stdin.buffer) if str(path) == "-" else opener(path, "rb") as file:
        try:
            start = file.read(_CHUNK_BYTES)
            is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            lines = Lines("utf-16" if is_wide else "utf-8-sig")
            yield from lines.feed(start)
            for data in iter(partial(file.read, _CHUNK_BYTES), b""):
                yield from lines.feed(data)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{path} cannot be unpacked ({error}). Give the plain log.") from None
        yield from lines.finish()
