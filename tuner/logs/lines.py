"""Bytes as lines of plain text, in bounded memory."""

import gzip
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from tuner.errors import InputError
from tuner.spec.document import decoder

_LONGEST = 2**16
_CHUNK_BYTES = 2**16
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CONTROLS = [chr(code) for code in (*range(32), 127) if chr(code) not in "\t\n"]


class Lines:
    """Decodes a stream of bytes into lines, dropping control codes and the start of huge lines."""

    def __init__(self) -> None:
        self._decode = decoder("replace")
        self._unfinished = ""

    def feed(self, data: bytes) -> list[str]:
        """Takes the next bytes, and returns the non-empty lines that they complete."""
        # A progress bar ends its lines with a return alone.
        text = self._unfinished + self._decode(data, False).replace("\r", "\n")
        finished, _, rest = text.rpartition("\n")
        self._unfinished = rest[-_LONGEST:]
        return _plain_lines(finished)

    def finish(self) -> list[str]:
        """Returns the last line, if the stream ended without a line break."""
        last, self._unfinished = self._unfinished + self._decode(b"", True), ""
        return _plain_lines(last)


def _plain_lines(text: str) -> list[str]:
    """Splits text into lines, without colour and control codes, and with plain spaces."""
    text = _ESCAPE.sub("", text).replace("\N{NO-BREAK SPACE}", " ")  # from a web page
    for code in _CONTROLS:  # several times faster than a regular expression
        if code in text:
            text = text.replace(code, "")
    return [line[-_LONGEST:] for line in text.split("\n") if line]


def lines_of(path: Path) -> Iterator[str]:
    """Yields the lines of a log file. `-` is standard input, and a .gz file is unpacked."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name the log files in it.")
    opener, lines = gzip.open if path.suffix == ".gz" else open, Lines()
    with nullcontext(sys.stdin.buffer) if str(path) == "-" else opener(path, "rb") as file:
        try:
            for data in iter(partial(file.read, _CHUNK_BYTES), b""):
                yield from lines.feed(data)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{path} cannot be unpacked ({error}). Give the plain log.") from None
        yield from lines.finish()
