"""A throw-away overlay over the file system, and a network with nobody else on it."""

import ctypes
import fcntl
import os
import re
import socket
import struct
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

_LIBC = ctypes.CDLL(None, use_errno=True)
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1  # mount_setattr(2)
_PR_CAP_AMBIENT, _CLEAR_ALL = 47, 4  # prctl(2)
_KERNELS = (Path("/proc"), Path("/sys"), Path("/dev"))
_SET_FLAGS, _UP = 0x8914, 1  # netdevice(7)
_LAYERS = Path("/dev/shm")
MOST_MIB = 64  # of written files, in all


@dataclass(frozen=True)
class Changes:
    """What a script has made on the overlay, by real path."""

    files: dict[str, str | None] = field(default_factory=dict)  # None is too large to keep
    links: dict[str, str] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)


def unshare_words(*, is_offline: bool = False) -> list[str]:
    """The command that starts its arguments with mounts and processes of their own."""
    as_user = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
    network = ["--net"] if is_offline else []
    return ["unshare", *as_user, *network, "--mount", "--pid", "--kill-child", "--mount-proc"]


def is_possible(python: list[str]) -> bool:
    """True if this kernel lets `python` make the overlay."""
    return _succeeds([*unshare_words(), *python, "-m", __name__])


def can_go_offline() -> bool:
    """True if this kernel gives a script a network of its own. Some sites turn only that off."""
    return _succeeds([*unshare_words(is_offline=True), "true"])


def _succeeds(command: list[str]) -> bool:
    with suppress(OSError):
        return subprocess.run(command, capture_output=True, check=False).returncode == 0
    return False


def start_loopback() -> None:
    """Brings up the new network's own loopback, on which scripts look for a free port."""
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def failed_connections() -> int:
    """The kernel's count of this network's connections and packets that reached nobody."""
    counts: dict[str, str] = {}
    with suppress(OSError):
        rows = [line.split() for line in Path("/proc/net/snmp").read_text().splitlines()]
        for names, values in zip(rows[::2], rows[1::2], strict=False):
            counts |= zip(names, values, strict=False)
        counts |= re.findall(r"(\w+)\s+(\d+)", Path("/proc/net/snmp6").read_text())
    failures = ("OutNoRoutes", "AttemptFails", "NoPorts", "Ip6OutNoRoutes", "Udp6NoPorts")
    return sum(int(counts.get(name, 0)) for name in failures)


def changes(uppers: Mapping[Path, Path]) -> Changes:
    """What has been written since `enter`, which gave `uppers`. Small files are read first."""
    found, sizes = Changes(), {}
    for upper, folder in {**uppers, _LAYERS: _LAYERS}.items():
        for parent, folders, names in os.walk(upper):
            folders[:] = (name for name in folders if not name.startswith(".tune-"))
            for name in (*folders, *names):
                path = folder / Path(parent, name).relative_to(upper)
                with suppress(OSError):
                    if path.is_symlink():
                        found.links[str(path)] = os.path.realpath(path)
                    elif path.is_dir():
                        found.folders.append(str(path))
                    elif path.is_file():
                        sizes[path] = path.stat().st_size
    room = MOST_MIB * 2**20
    for path in sorted(sizes, key=sizes.__getitem__):
        room -= sizes[path]
        with suppress(OSError):
            found.files[str(path)] = os.fsdecode(path.read_bytes()) if room >= 0 else None
    return found


def enter() -> dict[Path, Path]:
    """Makes every mount read-only, and lays a writable copy in memory over each folder.

    Call it under `unshare_words`. A folder that takes no overlay stays read-only. Raises `OSError`
    if that is so of the current folder. Returns the folder that each layer of writes is over.
    """
    here, numbers = Path.cwd(), count()
    lines = Path("/proc/self/mountinfo").read_text(errors="surrogateescape").splitlines()
    mounts = {Path(re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), x.split()[4])) for x in lines}
    attributes = (ctypes.c_uint64 * 4)(_READ_ONLY)
    size = ctypes.c_size_t(ctypes.sizeof(attributes))
    _checked(_LIBC.syscall(_MOUNT_SETATTR, _AT_FDCWD, b"/", _AT_RECURSIVE, attributes, size))
    uppers = {}
    _checked(_LIBC.mount(b"tmpfs", bytes(_LAYERS), b"tmpfs", 0, None))

    def cover(folder: Path) -> None:
        if any(mount != folder and mount.is_relative_to(folder) for mount in mounts):
            # An overlay would hide the mounts below it.
            for child in folder.iterdir():
                with suppress(OSError):
                    if child not in _KERNELS and not child.is_symlink() and child.is_dir():
                        cover(child)
            return
        upper, work = (_LAYERS / f".tune-{next(numbers)}" for _ in range(2))
        upper.mkdir()
        work.mkdir()
        upper.chmod(folder.stat().st_mode)
        os.chdir(folder)  # so that no name needs escaping
        options = f"lowerdir=.,upperdir={upper},workdir={work}" + ",userxattr" * bool(os.geteuid())
        _checked(_LIBC.mount(b"overlay", bytes(folder), b"overlay", 0, options.encode()))
        uppers[upper] = folder

    cover(Path("/"))
    # Without privileges, a write fails below another's folder, unless the overlay starts lower.
    for folder in {_topmost_own(each) for each in (here, Path.home())} if os.geteuid() else ():
        with suppress(OSError):
            cover(folder)
    os.chdir(here)
    if os.statvfs(here).f_flag & os.ST_RDONLY:
        raise OSError(f"{here} takes no overlay")
    _LIBC.prctl(_PR_CAP_AMBIENT, _CLEAR_ALL, 0, 0, 0)
    return uppers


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
