"""Has the kernel kill process groups when this process ends, so that nothing need survive it.

A pipe can signal a process group when its other end closes (fcntl(2): O_ASYNC, F_SETOWN,
F_SETSIG). This process holds both ends, so whichever closes first as it dies sends SIGKILL.
"""

import fcntl
import os
import signal
from contextlib import suppress

import psutil


class Tripwires:
    """For a subreaper that leads its own session: a descendant's group then holds no stranger."""

    def __init__(self) -> None:
        self._pipes = {os.getpgrp(): _armed_pipe(os.getpgrp())}
        self._strangers: set[int] = set()

    def follow_descendants(self) -> None:
        """Covers the groups that they have made since, as a daemon or `timeout` does."""
        members = {}
        for pid in psutil.pids():
            with suppress(OSError):
                members[os.getpgid(pid)] = pid
        self._strangers &= members.keys()
        for group in members.keys() - self._pipes.keys() - self._strangers:
            with suppress(psutil.Error, OSError):  # it has just ended
                if _is_a_descendant(members[group]):
                    self._pipes[group] = _armed_pipe(group)
                else:
                    self._strangers.add(group)
        for group in self._pipes.keys() - members.keys():
            try:
                os.killpg(group, 0)  # the list may have missed a member that was being forked
            except OSError:
                for end in self._pipes.pop(group):
                    os.close(end)


def _is_a_descendant(pid: int) -> bool:
    while pid not in (0, os.getpid()):
        pid = psutil.Process(pid).ppid()
    return pid != 0


def _armed_pipe(group: int) -> tuple[int, int]:
    ends = os.pipe()
    for end in ends:
        fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    return ends
