"""A keeper process, which ends everything below it when its owner or the keeper itself dies.

Process groups and parent-death signals miss ranks under torchrun and Ray's agents. A keeper is
a subreaper above the tree. It holds one end of a socket; when the owner's end closes, as it
does on `kill -9`, the keeper kills every descendant and removes the tree's scratch folder.
If the keeper is killed too, the kernel kills the tree: see `Tripwires`.
"""

import fcntl
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from tuner.dispatch.node.descendants import adopt_orphans, kill_descendants, reap
from tuner.sandbox.hold import remove
from tuner.sandbox.mounts import is_in_memory

# Ray's socket paths leave about 45 bytes for the whole folder. It refuses any that is not ASCII,
# and puts it unquoted into command lines.
_RAY_SAFE_PATH = re.compile(r"[A-Za-z0-9_./-]{1,20}")

RANK_SERVER = "tuner.dispatch.node.rank_server"


class Tripwires:
    """Has the kernel kill process groups when this process ends.

    A pipe can signal a process group when its other end closes (fcntl(2): O_ASYNC, F_SETOWN,
    F_SETSIG). This process holds both ends, so whichever closes first as it dies sends SIGKILL.

    Use it only in a subreaper that leads its own session: a descendant's process group then holds
    no unrelated process.
    """

    def __init__(self) -> None:
        self._pipes = {os.getpgrp(): _armed_pipe(os.getpgrp())}
        self._unrelated: set[int] = set()

    def follow_descendants(self) -> None:
        """Adds each new process group of a descendant to those to kill, and drops ended groups.

        Daemons and `timeout` make such groups, so call this regularly.
        """
        members = {}
        for pid in psutil.pids():
            with suppress(OSError):
                members[os.getpgid(pid)] = pid
        self._unrelated &= members.keys()
        for group in members.keys() - self._pipes.keys() - self._unrelated:
            with suppress(psutil.Error, OSError):  # it has just ended
                if _is_a_descendant(members[group]):
                    self._pipes[group] = _armed_pipe(group)
                else:
                    self._unrelated.add(group)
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
    """Returns a pipe that sends SIGKILL to a process group when either end closes."""
    ends = os.pipe()
    for end in ends:
        fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    return ends


class SupervisedProcess:
    """Runs commands side by side under a keeper, until all have ended.

    The owner talks over `channel`, which closes when they have. A module gets the other end from
    `owner_channel()`. A word's `{scratch}` is a new folder, which the keeper removes at the end.
    """

    def __init__(self, commands: Sequence[Sequence[str]], env: Mapping[str, str]) -> None:
        self._lifeline, far_lifeline = socket.socketpair()
        near_channel, far_channel = socket.socketpair()
        self.channel = Connection(near_channel.detach())
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        arguments = [str(far_lifeline.fileno()), *map(json.dumps, commands)]
        with far_lifeline, far_channel:
            subprocess.run(
                [sys.executable, "-P", "-m", __name__, *arguments],
                env=env,
                stdin=far_channel.fileno(),
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[far_lifeline.fileno()],
                start_new_session=True,
                check=False,
            )

    @classmethod
    def of_module(cls, module: str, env: Mapping[str, str]) -> "SupervisedProcess":
        """Runs `python -m module SCRATCH`."""
        return cls([[sys.executable, "-P", "-m", module, "{scratch}"]], env)

    def last_words(self) -> str:
        """Returns the last exception line near the end of its output, or else the last line."""
        size = os.fstat(self._output.fileno()).st_size
        tail = os.pread(self._output.fileno(), 2**14, max(0, size - 2**14))
        lines = tail.decode(errors="replace").strip().splitlines() or [""]
        raised = [line for line in lines if re.match(r"[\w.]*(Error|Exception): ", line)]
        return (raised or lines)[-1]

    def close(self) -> None:
        """Ends the process and its descendants, and waits until they are gone."""
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
            self._lifeline.recv(1)
        self._lifeline.close()
        self.channel.close()
        self._output.close()


def owner_channel() -> Connection:
    """Returns a supervised module's channel to its owner.

    The channel arrives as stdin, and is moved off it so that children do not inherit it.
    """
    channel = Connection(os.dup(0))
    _drop_stdin()
    return channel


def _drop_stdin() -> None:
    """Points this process's stdin at /dev/null."""
    null = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null, 0)
    os.close(null)


def _new_scratch() -> str:
    """Creates a temporary folder whose path Ray accepts, or exits.

    One on a disk goes first, as it takes the checkpoints that trials save.
    """
    roots = filter(_RAY_SAFE_PATH.fullmatch, (tempfile.gettempdir(), "/tmp", "/var/tmp"))
    for root in sorted(roots, key=lambda root: is_in_memory(Path(root))):
        with suppress(OSError):
            return tempfile.mkdtemp("", "tune-", root)
    sys.exit(
        "/tmp cannot be written. Set TMPDIR to a folder whose path has at most 20 characters, "
        "with no space or accent."
    )


def _scratches_below() -> Iterator[str]:
    """The scratch folders of rank servers under a private Ray, whose keepers are killed with it."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            match process.cmdline():
                case [_, "-P", "-m", module, scratch] if module == RANK_SERVER:
                    yield scratch


def _keep(lifeline: int, commands: Sequence[Sequence[str]]) -> None:
    """Runs the keeper: starts the commands, waits, then kills every descendant.

    The wait ends when all have exited, the `lifeline` socket closes or a signal arrives.
    """
    if os.fork():  # no longer the owner's child, which Ray would kill along with its worker
        os._exit(0)
    os.setsid()
    adopt_orphans()
    tripwires = Tripwires()
    signalled: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda received, _: signalled.append(received))
    scratch = _new_scratch()
    try:
        words = ([word.replace("{scratch}", scratch) for word in each] for each in commands)
        children = [subprocess.Popen(each) for each in words]
        _drop_stdin()
        running = {child.pid for child in children}
        while running and not (signalled or select.select([lifeline], [], [], 0.2)[0]):
            tripwires.follow_descendants()
            running -= reap().keys()
    except OSError as error:
        sys.exit(f"cannot run {error.filename}: {error.strerror}")
    finally:
        folders = {scratch, *_scratches_below()}
        kill_descendants()
        for folder in folders:
            remove(Path(folder))


if __name__ == "__main__":
    _keep(int(sys.argv[1]), [json.loads(command) for command in sys.argv[2:]])
