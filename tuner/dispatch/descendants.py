"""Ending everything that this process started, however it has tried to get away."""

import ctypes
import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tuner.dispatch.compile_locks import locks_held_by

_PR_SET_CHILD_SUBREAPER = 36  # from linux/prctl.h


def adopt_orphans() -> None:
    """From now on a descendant whose parent ends, a daemon say, stays a descendant."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def reap() -> dict[int, int]:
    """The exit status of each child that has ended, by pid. A signal is its negative."""
    ended = {}
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended


def kill_descendants(patience_s: float = 60) -> None:
    """Returns when they are gone, and so have given their GPUs back."""
    deadline = time.monotonic() + patience_s  # one stuck in a driver call may never die
    locks: set[Path] = set()
    while (alive := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in alive:
            with suppress(psutil.Error, OSError):
                locks.update(locks_held_by(process))
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)
        reap()
    for lock in locks:
        with suppress(OSError):
            lock.unlink()
