"""stdout and stderr that outlive their readers, so that a command always does its work."""

import errno
import io
import sys
from typing import Any, TextIO

_READER_GONE = (errno.EPIPE, errno.ECONNRESET, errno.EIO)  # a pipe, a socket, a terminal


class _Outlet(io.FileIO):
    """A standard stream's descriptor, which drops what it cannot write.

    A result that is lost for any other reason than its reader's leaving raises, once.
    """

    def __init__(self, descriptor: int, *, has_results: bool) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._must_report = has_results
        self._is_file = self.seekable()  # where EIO is the disk's fault

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if self._must_report and (self._is_file or error.errno not in _READER_GONE):
                self._must_report = False  # or Python's flush at exit would report it again
                raise OSError(error.errno, error.strerror, "stdout") from None
            return len(data)


def outlast_readers() -> None:
    """Replaces stdout and stderr, for us and for every library that prints."""
    sys.stdout = sys.stdout and _reopened(sys.stdout, has_results=True)
    sys.stderr = sys.stderr and _reopened(sys.stderr, has_results=False)


def _reopened(stream: TextIO, *, has_results: bool) -> TextIO:
    # A batch job's locale may be plain ASCII.
    encoding = "utf-8" if stream.encoding == "ascii" else stream.encoding
    buffered = io.BufferedWriter(_Outlet(stream.fileno(), has_results=has_results))
    return io.TextIOWrapper(buffered, encoding, stream.errors, line_buffering=True)
