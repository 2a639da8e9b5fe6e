"""Noticing that a trial has changed a file where the user keeps checkpoints or outputs."""

# Paths are strings here, as a scan of many thousands would be several times slower with `Path`.
# ruff: noqa: PTH110, PTH112, PTH114, PTH120

import os
import stat
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from tuner.errors import TuneError
from tuner.records import Trial
from tuner.spec.job import Job
from tuner.trainers.outputs import POINTERS, OutputPath, unguarded_outputs
from tuner.trainers.registry import trainer_of

# Limits on scanning one path. Whatever its size, a later check takes about as long as the scan.
_SCAN_S = 1.5
_MOST_ENTRIES = 200_000

Stamp = tuple[int, int, int]  # the inode, the size and the time of the last change


class Snapshot:
    """The entries at and below `root`, shallowest first, up to `most` or a time limit.

    Each has a stamp: its inode, size and time of change. No file is read. A folder's stamp changes
    with its list of names, so a check lists only the folders that changed. `study` is the study's
    folder, which is ignored. `is_whole` is False if a limit ended the scan.
    """

    def __init__(self, root: Path, study: Path, most: int = _MOST_ENTRIES) -> None:
        self._root, self._study = os.path.realpath(root), os.path.realpath(study)
        self._own_logs = {found[0] for descriptor in (1, 2) if (found := _stamp(descriptor))}
        self._stamps: dict[str, Stamp] = {}
        self._listed: set[str] = set()  # the folders of which every entry is known
        # A path that is not there may be a prefix of file names, as in model-100.pt.
        self._siblings = None if os.path.exists(self._root) else set(self._namesakes())
        self.is_whole = self._scan(most, time.monotonic() + _SCAN_S)

    def __len__(self) -> int:
        return len(self._stamps)

    def change(self) -> str | None:
        """Describes one change since the snapshot, such as `/a/b was removed`, or gives None."""
        if self._siblings is not None:
            return next(
                self._created(p for p in self._namesakes() if p not in self._siblings), None
            )
        folders = []
        for path, before in self._stamps.items():
            if (now := _stamp(path)) == before:
                continue
            if now is None:
                return f"{path} was removed"
            if not os.path.isdir(path):
                return f"{path} was changed"
            folders.append(path)
        for folder in folders:
            if folder not in self._listed:
                return f"a file was added to {folder} or removed from it"
            if made := next(self._created(_entries(folder)), None):
                return made
        return None

    def _scan(self, most: int, deadline: float) -> bool:
        """Stamps entries breadth first. Returns False if a limit ended the scan early."""
        # Checkpoint pointer files go first, as the scan of a huge folder may never reach them.
        first = [self._root, *(f"{self._root}/{name}" for name in POINTERS)]
        folders = deque(path for path in first if self._record(path))
        while folders:
            for path in _entries(folder := folders.popleft()):
                if len(self._stamps) >= most or time.monotonic() > deadline:
                    return False
                if path not in self._stamps and self._record(path):
                    folders.append(path)
            self._listed.add(folder)
        return True

    def _record(self, path: str) -> bool:
        """Stamps a path, and returns whether it is a folder to scan. Links are not followed."""
        with suppress(OSError):
            found = os.lstat(path)
            if not self._is_ours(path, found.st_ino):
                self._stamps[path] = found.st_ino, found.st_size, found.st_mtime_ns
                return stat.S_ISDIR(found.st_mode)
        return False

    def _is_ours(self, path: str, inode: int) -> bool:
        """Returns True for the study folder, tune's own log and Python's bytecode caches."""
        return path == self._study or inode in self._own_logs or path.endswith("/__pycache__")

    def _created(self, paths: Iterator[str]) -> Iterator[str]:
        """Describes each new file at or below `paths`. An empty folder harms nothing."""
        for path in paths:
            if path in self._stamps or not (found := _stamp(path)) or self._is_ours(path, found[0]):
                continue
            if os.path.isdir(path) and not os.path.islink(path):
                yield from self._created(_entries(path))
            else:
                yield f"{path} was created"

    def _namesakes(self) -> Iterator[str]:
        """Yields the root if it exists, and siblings named like it, as `model-1.pt` is."""
        starts = tuple(self._root + mark for mark in "._-")
        siblings = (p for p in _entries(os.path.dirname(self._root)) if p.startswith(starts))
        return chain([self._root] * os.path.lexists(self._root), siblings)


def _stamp(path: str | int) -> Stamp | None:
    """Returns the stamp of a path or a file descriptor, or None if it cannot be read."""
    try:
        found = os.fstat(path) if isinstance(path, int) else os.lstat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


def _entries(folder: str) -> Iterator[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        yield from (entry.path for entry in entries)


class OutputWatch:
    """Watches the user's output paths that trials could still write to.

    Such a path is "unguarded": an argument of the user's command that tune does not override.
    """

    def __init__(self, job: Job, study: Path, notify: Callable[[str], None]) -> None:
        self._job, self._study, self._notify = job, study, notify
        self._snapshots: dict[OutputPath, Snapshot] = {}

    def before(self, trial: Trial) -> None:
        """Snapshots the trial's unguarded output paths, and warns of each new argument."""
        launch = trainer_of(self._job.spec).launch(self._job, trial.layout, trial.phase)
        for output in unguarded_outputs(self._job, launch):
            if output not in self._snapshots:
                self._watch(output)

    def check(self, trial: str) -> None:
        """Raises `TuneError`, naming `trial`, if a watched file has changed."""
        for output, snapshot in self._snapshots.items():
            if change := snapshot.change():
                raise TuneError(
                    f"{change} while {trial} ran, and {output.name} points there. Check that file. "
                    "Then override the argument in trainer.trial_args, as with {scratch}, in a new "
                    "--study; or list the path in trainer.may_write, and run the spec again. "
                    "`tune init` writes a command as a spec."
                )

    def _watch(self, output: OutputPath) -> None:
        if all(output.name != known.name for known in self._snapshots):
            self._notify(output.warning)
        self._snapshots[output] = snapshot = Snapshot(output.path, self._study)
        if not snapshot.is_whole:
            count = f"{len(snapshot):,}"
            self._notify(f"{output.path} is large: only its {count} uppermost entries are watched")
