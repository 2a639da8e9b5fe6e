"""What capture adds to the sandbox: no network, and no view of other processes."""

import fcntl
import os
import re
import socket
import struct
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tuner.sandbox.kernel import SYSCALLS, call, deny

_PR_CAP_AMBIENT, _CLEAR_ALL = 47, 4  # prctl(2)
_SET_FLAGS, _UP = 0x8914, 1  # netdevice(7)
MOST_MIB = 64  # of written files, in all


@dataclass(frozen=True)
class Changes:
    """What a script has made on the overlay, by real path."""

    files: dict[str, str | None] = field(default_factory=dict)  # None is too large to keep
    links: dict[str, str] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)


def unshare_words(*, is_offline: bool) -> list[str]:
    """The command that starts its arguments in namespaces of their own; empty if none may."""
    as_user = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
    network = ["--net"] if is_offline else []
    words = ["unshare", *as_user, *network, "--mount", "--pid", "--kill-child", "--mount-proc"]
    with suppress(OSError):
        if subprocess.run([*words, "true"], capture_output=True, check=False).returncode == 0:
            return words
    return []


def drop_capabilities() -> None:
    """Keeps those that `unshare_words` gave this process from the programs that it starts."""
    call("prctl", _PR_CAP_AMBIENT, _CLEAR_ALL, 0, 0, 0)


def start_loopback() -> None:
    """Brings up the new network's own loopback, on which scripts look for a free port."""
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def deny_network() -> None:
    """Refuses every socket of the internet, where a script can have no network of its own."""
    for family in (socket.AF_INET, socket.AF_INET6):
        deny(SYSCALLS["socket"], family)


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


def changes(written: Iterable[Path]) -> Changes:
    """What is at these paths. Small files are read first."""
    found, sizes = Changes(), {}
    for path in written:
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
