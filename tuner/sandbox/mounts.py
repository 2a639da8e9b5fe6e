"""A copy of the file tree in a mount namespace, where writes are thrown away or refused.

The real mounts are made read-only first, so whatever cannot be overlaid is still safe.
"""

from __future__ import annotations

import errno
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from tuner.sandbox.kernel import call

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000  # unshare(2)
_BIND, _MOVE, _RECURSIVE, _UNBINDABLE, _PRIVATE = 1 << 12, 1 << 13, 1 << 14, 1 << 17, 1 << 18
_READ_ONLY = _BIND | 32 | 1  # a remount; these and the next are from mount(2)
_LOCKED = {"nosuid": 2, "nodev": 4, "noexec": 8}  # a remount without privilege must repeat them
_ROOT, _SHM = Path("/"), Path("/dev/shm")
_KERNELS = (Path("/proc"), Path("/sys"), Path("/dev"))
_DAEMONS = ("docker.sock", "podman.sock", "containerd.sock")  # they start processes outside
# The second of each pair is for older kernels. Without `volatile`, unmounting syncs the disk.
_ROOTS_OPTIONS = ("redirect_dir=on,metacopy=on,volatile", "redirect_dir=on")
_USERS_OPTIONS = ("userxattr,volatile", "")


def is_in_memory(folder: Path) -> bool:
    """True if what is written to the folder takes the host's memory."""
    mounts, real = _mounts(), Path(os.path.realpath(folder))
    point = next((each for each in (real, *real.parents) if each in mounts), None)
    return point is not None and mounts[point][0] in ("tmpfs", "ramfs")


class Tree:
    """Moves this process, which must have one thread, into its own copy of the file tree.

    `layers` is an empty folder that takes the writes. Only `real` stays writable. `places` are
    paths that the job names. Without `overlays`, writes are refused. Raises `OSError` if the kernel
    does not allow it.
    """

    def __init__(
        self, layers: Path, real: Sequence[Path], places: Iterable[Path], *, overlays: bool
    ) -> None:
        # First, as looking at a path also mounts what the host mounts on demand.
        anchors = sorted(set(filter(None, map(_anchor, places))))
        _unshare()
        self._mounts = _mounts()
        self._uppers: dict[Path, Path] = {}  # the layer of writes over each folder
        self._stubs: set[Path] = set()
        self._numbers = count()
        self._freeze_all_but([layers, *real])
        self._open(layers, overlays)
        self._lay(_ROOT)
        self._rebuild(_SHM)  # not an overlay, as glibc before 2.34 looks for a tmpfs there
        for anchor in () if _is_root() else anchors:
            if anchor not in self._uppers and not _is_within(anchor, _KERNELS):
                self._lay(anchor)
        for path in real:
            self._bind(path)
        for path in _sockets().union(self._mounts):
            with suppress(OSError):
                if path.name in _DAEMONS:
                    _mount(os.devnull, self._inside(path), _BIND)
                elif path not in self._mounts:  # no connection passes through an overlay
                    self._bind(path)
        os.chdir(self._inside(_ROOT))
        _mount(".", _ROOT, _MOVE)
        os.chroot(".")

    def written(self) -> Iterator[Path]:
        """The files, links and folders that have been made or changed since."""
        for folder, upper in self._uppers.items():
            for parent, folders, files in os.walk(upper):
                paths = (folder / Path(parent, x).relative_to(upper) for x in (*folders, *files))
                yield from (x for x in paths if x not in self._stubs and os.path.lexists(x))

    def _freeze_all_but(self, real: Sequence[Path]) -> None:
        for path in real:
            _mount(path, path, _BIND | _RECURSIVE)
        for point, (_, flags) in self._mounts.items():
            is_a_device = _is_within(point, _KERNELS) and not _is_within(point, [_SHM])
            try:
                if not (is_a_device or _is_within(point, real)):
                    _mount("", point, _READ_ONLY | flags)
            except OSError as error:
                if error.errno == errno.EPERM or point == _ROOT:
                    raise  # any other is hidden, stale, or out of the job's reach too

    def _open(self, layers: Path, overlays: bool) -> None:
        """Finds where and how overlays can keep their writes: on disk, or else in capped memory."""
        self._options: str | None = None
        if overlays and (is_in_memory(layers) or not self._try_overlays(layers)):
            _mount("tmpfs", layers, kind="tmpfs", options="size=10%")
            if not self._try_overlays(layers):
                raise OSError("no overlay can be mounted")
        self._layers = _held_open(layers)
        (root := self._inside(_ROOT)).mkdir()
        _mount(root, root, _BIND)
        _mount("", root, _UNBINDABLE)  # or binding a folder above it would copy the copy

    def _try_overlays(self, layers: Path) -> bool:
        self._layers = _held_open(layers)
        for options in _ROOTS_OPTIONS if _is_root() else _USERS_OPTIONS:
            with suppress(OSError):
                self._overlay(layers, self._new_folder(), options)
                self._options = options
                return True
        return False

    def _lay(self, path: Path) -> None:
        """Shows a path in the copy, with the mounts below it."""
        if path in _KERNELS:
            return self._bind(path)
        below = [each for each in self._mounts if each != path and _is_within(each, [path])]
        try:
            if self._options is None or not (path.is_dir() and os.access(path, os.X_OK)):
                return self._bind(path)
            self._uppers[path] = self._overlay(path, self._inside(path), self._options)
        except OSError:
            # Without privilege, a folder with a mount below it takes no overlay.
            if below and os.access(path, os.R_OK):
                return self._rebuild(path)
            self._bind(path)
        for point in below:
            if not any(parent in below for parent in point.parents):
                with suppress(OSError):
                    self._lay(point)
        return None

    def _rebuild(self, folder: Path) -> None:
        """Shows a new folder that has the same entries. The files among them are read-only."""
        entries, upper = list(folder.iterdir()), self._new_folder(like=folder)
        if folder == _SHM:
            size = os.statvfs(folder).f_blocks * os.statvfs(folder).f_frsize
            _mount("tmpfs", upper, kind="tmpfs", options=f"size={size}")
        _mount(upper, self._inside(folder), _BIND)
        self._uppers[folder] = upper
        self._stubs.update(entries)
        for entry in entries:
            with suppress(OSError):
                if entry.is_symlink():
                    self._inside(entry).symlink_to(entry.readlink())
                else:
                    (Path.mkdir if entry.is_dir() else Path.touch)(self._inside(entry))
                    self._lay(entry)

    def _overlay(self, lower: Path, target: Path, options: str) -> Path:
        upper, work = self._new_folder(like=lower), self._new_folder()
        held = _held_open(lower)
        try:
            options = f"lowerdir={held},upperdir={upper},workdir={work},{options}"
            _mount("overlay", target, kind="overlay", options=options)
        finally:
            os.close(int(held.name))
        return upper

    def _new_folder(self, like: Path | None = None) -> Path:
        (folder := self._layers / str(next(self._numbers))).mkdir()
        if like:
            folder.chmod(stat.S_IMODE(like.stat().st_mode) | stat.S_IRWXU)
            with suppress(OSError):  # only root can
                os.chown(folder, like.stat().st_uid, like.stat().st_gid)
        return folder

    def _bind(self, path: Path) -> None:
        _mount(path, self._inside(path), _BIND | _RECURSIVE)

    def _inside(self, path: Path) -> Path:
        return self._layers / "root" / path.relative_to(_ROOT)


def _unshare() -> None:
    user, group = os.geteuid(), os.getegid()
    try:
        call("unshare", _NEW_MOUNTS)
    except PermissionError:
        call("unshare", _NEW_MOUNTS | _NEW_USERS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount("", _ROOT, _PRIVATE | _RECURSIVE)


def _is_root() -> bool:
    """True outside any user namespace, where only root can have come this far."""
    return Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]


def _anchor(place: Path) -> Path | None:
    """The folder at which an overlay must start for a user to write at `place`, if they may.

    An overlay without privilege cannot copy up a folder of another owner or group.
    """
    with suppress(OSError, ValueError):
        real = Path(os.path.realpath(place))
        folders = [each for each in (real, *real.parents) if os.path.isdir(f"{each}/.")]  # noqa: PTH112
        own = os.geteuid(), os.getegid()
        others = (x for x in folders if (x.stat().st_uid, x.stat().st_gid) != own)
        return next(others, None) if os.access(folders[0], os.W_OK) else None
    return None


def _mounts() -> dict[Path, tuple[str, int]]:
    """Each mount point's type of file system, and its locked flags."""
    found = {}
    for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).split("\n")[:-1]:
        fields = line.split(" ")
        point = re.sub(r"\\(\d{3})", lambda escape: chr(int(escape[1], 8)), fields[4])
        flags = sum(_LOCKED.get(name, 0) for name in fields[5].split(","))
        found[Path(point)] = fields[fields.index("-") + 1], flags
    return found


def _sockets() -> set[Path]:
    """The socket files of running services, such as the one that looks up users."""
    names = re.findall(r" (/.*)", os.fsdecode(Path("/proc/net/unix").read_bytes()))
    return {Path(os.path.realpath(name)) for name in names}


def _held_open(folder: Path) -> Path:
    """A path to the folder that needs no escaping, and outlasts the change of root."""
    return Path(f"/proc/self/fd/{os.open(folder, os.O_PATH)}")


def _is_within(path: Path, folders: Iterable[Path]) -> bool:
    return any(map(path.is_relative_to, folders))


def _mount(
    source: str | Path, target: Path, flags: int = 0, kind: str = "", options: str = ""
) -> None:
    call("mount", os.fsencode(source), bytes(target), kind.encode(), flags, options.encode())
