"""A throw-away overlay over the file system, so that a script's writes reach nobody's files."""

import ctypes
import os
import re
import subprocess
from contextlib import suppress
from itertools import count
from pathlib import Path

_LIBC = ctypes.CDLL(None, use_errno=True)
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1  # mount_setattr(2)
_PR_CAP_AMBIENT, _CLEAR_ALL = 47, 4  # prctl(2)
_KERNELS = (Path("/proc"), Path("/sys"), Path("/dev"))


def unshare_words() -> list[str]:
    """The command that starts its arguments with mounts and processes of their own."""
    as_user = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
    return ["unshare", *as_user, "--mount", "--pid", "--kill-child", "--mount-proc"]


def is_possible(python: list[str]) -> bool:
    """True if this kernel lets `python` make the overlay."""
    with suppress(OSError):
        command = [*unshare_words(), *python, "-m", __name__]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0
    return False


def enter() -> None:
    """Makes every mount read-only, and lays a writable copy in memory over each folder.

    Call it under `unshare_words`. A folder that takes no overlay stays read-only. Raises `OSError`
    if that is so of the current folder.
    """
    here, numbers = Path.cwd(), count()
    lines = Path("/proc/self/mountinfo").read_text(errors="surrogateescape").splitlines()
    mounts = {Path(re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), x.split()[4])) for x in lines}
    attributes = (ctypes.c_uint64 * 4)(_READ_ONLY)
    size = ctypes.c_size_t(ctypes.sizeof(attributes))
    _checked(_LIBC.syscall(_MOUNT_SETATTR, _AT_FDCWD, b"/", _AT_RECURSIVE, attributes, size))
    layers = Path("/dev/shm")
    _checked(_LIBC.mount(b"tmpfs", bytes(layers), b"tmpfs", 0, None))

    def cover(folder: Path) -> None:
        if any(mount != folder and mount.is_relative_to(folder) for mount in mounts):
            # An overlay would hide the mounts below it.
            for child in folder.iterdir():
                with suppress(OSError):
                    if child not in _KERNELS and not child.is_symlink() and child.is_dir():
                        cover(child)
            return
        upper, work = (layers / f".tune-{next(numbers)}" for _ in range(2))
        upper.mkdir()
        work.mkdir()
        upper.chmod(folder.stat().st_mode)
        os.chdir(folder)  # so that no name needs escaping
        options = f"lowerdir=.,upperdir={upper},workdir={work}" + ",userxattr" * bool(os.geteuid())
        _checked(_LIBC.mount(b"overlay", bytes(folder), b"overlay", 0, options.encode()))

    cover(Path("/"))
    # Without privileges, a write fails below another's folder, unless the overlay starts lower.
    for folder in {_topmost_own(each) for each in (here, Path.home())} if os.geteuid() else ():
        with suppress(OSError):
            cover(folder)
    os.chdir(here)
    if os.statvfs(here).f_flag & os.ST_RDONLY:
        raise OSError(f"{here} takes no overlay")
    _LIBC.prctl(_PR_CAP_AMBIENT, _CLEAR_ALL, 0, 0, 0)


def _topmost_own(folder: Path) -> Path:
    """The highest folder above this one that the user owns, with only their own in between."""
    while folder.parent != folder and folder.parent.stat().st_uid == os.geteuid():
        folder = folder.parent
    return folder


def _checked(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


if __name__ == "__main__":
    enter()
