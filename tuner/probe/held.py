"""Verifies from inside that a process is in the sandbox, and names the path of a refused save."""

from __future__ import annotations

import functools
import os
import resource
from typing import Any

from . import after_import, leave

_RLIMIT_LOCKS, _MARK = 10, 7_414_213  # as in sandbox/hold.py
_ESCAPED = (
    b"tune cannot hold this process, as the job started it outside the sandbox. Give tune one "
    b"rank's command, or pass --no-sandbox, and trials may overwrite your files\n"
)


def install() -> None:
    """Ends a process that has a held job's variables but is not held, as one under srun."""
    if "TUNE_SANDBOX" not in os.environ:
        return
    if resource.getrlimit(_RLIMIT_LOCKS)[0] != _MARK:
        os.write(2, _ESCAPED)
        leave(1)
    after_import("torch", _name_the_path)


def _name_the_path(torch: Any) -> None:
    if not (save := getattr(torch, "save", None)):
        return

    @functools.wraps(save)
    def save_and_name(obj: Any, f: Any, *more: Any, **named: Any) -> None:
        try:
            save(obj, f, *more, **named)
        except RuntimeError as error:
            if "open file failed" not in str(error):
                raise
            raise OSError(f"{str(error).rpartition('strerror: ')[2]}: {str(f)!r}") from None

    torch.save = save_and_name
