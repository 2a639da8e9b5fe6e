"""Ending every process that this one started, and removing what they leave half-made in caches.

torch builds an extension under a file named `lock`. If the builder is killed the file stays,
and older releases of torch then wait for it without end.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tuner.sandbox.hold import caches_of
from tuner.sandbox.kernel import call

_PR_SET_CHILD_SUBREAPER = 36  # from linux/prctl.h
_LONGEST_BUILD_S = 600
# Where a package builds its own kernels, beside their source.
_IN_A_CHECKOUT = ("*/fused_kernels/build/lock", "*/legacy/fused_kernels/build/lock")


def adopt_orphans() -> None:
    """Makes this process a subreaper, so that orphans such as daemons stay its descendants."""
    call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reap() -> dict[int, int]:
    """Reaps the children that have ended. Returns each pid's exit status, or -N for signal N."""
    ended = {}
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended


def kill_descendants() -> None:
    """Kills every descendant and removes their compile locks and unfinished cache files.

    Waits up to a minute until they are gone, and so have freed their GPUs.
    """
    deadline = time.monotonic() + 60  # one stuck in a driver call may never die
    while (alive := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        # The files go first, as this process may be killed too before it is done.
        for act in (psutil.Process.suspend, _remove_half_made, psutil.Process.kill):
            for process in alive:
                with suppress(psutil.Error, OSError):
                    act(process)
        time.sleep(0.01)
        reap()


def _remove_half_made(process: psutil.Process) -> None:
    """Removes the torch compile locks that a process holds, and the cache files that it is writing.

    Only the process that made such a lock has it open, and it opens it for reading.
    """
    files = [(Path(file.path), file.mode) for file in process.open_files()]
    locks = [path for path, mode in files if mode == "r" and path.name == "lock"]
    written = [path for path, mode in files if mode == "w"]
    caches = caches_of(process.environ()) if written else []
    for path in (each for each in locks if each.with_name("build.ninja").exists()):
        path.unlink()
    for path in (each for each in written if any(map(each.is_relative_to, caches))):
        path.unlink(missing_ok=True)


def old_lock(directory: str | None) -> Path | None:
    """Finds a compile lock too old for a live compile, in torch's cache or the trainer's checkout.

    `directory` is where the trainer runs. The lock is not ours, so it is reported, never removed.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torch_extensions"
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or cache)
    with suppress(OSError):
        found = [*root.glob("*/lock"), *root.glob("*/*/lock")]
        if directory:
            found += (lock for pattern in _IN_A_CHECKOUT for lock in Path(directory).glob(pattern))
        return next((p for p in found if time.time() - p.stat().st_mtime > _LONGEST_BUILD_S), None)
    return None
