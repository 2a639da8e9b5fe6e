"""The ledger: a file with what a study has cost over all of its runs.

The tune that runs the study, its writer, rewrites it every few seconds, so it is a heartbeat too.
"""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from pydantic import NonNegativeFloat

from tuner.store.files import JsonFile
from tuner.store.folder import StudyFolder

_RENEWAL_S = 3.0
_FRESH_S = 60.0  # allows for clocks that differ, and for a file system's caches


class Ledger(JsonFile):
    """The wall time and GPU-hours that a study has spent, and which host is writing it."""

    fix = "Restore a copy, or remove it to count the study's time from zero."
    wall_s: NonNegativeFloat = 0
    gpu_hours: NonNegativeFloat = 0
    writer: str | None = None  # its host, until it has left in good order
    written_at: float = 0

    @property
    def is_kept_elsewhere(self) -> bool:
        """True if a tune on another host has renewed the ledger lately.

        Some file systems keep a lock only from other processes on the same machine.
        """
        is_fresh = abs(time.time() - self.written_at) < _FRESH_S
        return is_fresh and self.writer not in (None, socket.gethostname())


def read_ledger(folder: StudyFolder) -> Ledger:
    """Reads the study's ledger, or returns an empty one if it has none."""
    return Ledger.read(folder.ledger)


def refuse_a_remote_writer(folder: StudyFolder) -> None:
    """Raises `InputError` if a tune on another host is still renewing the ledger.

    If the ledger is that fresh, it sleeps for a few seconds to see whether it changes.
    """
    before = read_ledger(folder)
    if before.is_kept_elsewhere:
        time.sleep(2.5 * _RENEWAL_S)
        if read_ledger(folder).writer and read_ledger(folder) != before:
            raise folder.in_use(f" on {before.writer}")


class CostMeter:
    """Adds this run's wall time and GPU-hours to the ledger.

    Set `devices` to a function that returns how many devices the run holds at that moment.
    """

    def __init__(self, folder: StudyFolder) -> None:
        self._folder, self._ledger = folder, read_ledger(folder)
        self.devices: Callable[[], int] = lambda: 0
        self._read_at: float | None = None  # None while it stands still
        self._lock = threading.Lock()

    def read(self) -> Ledger:
        """Returns the study's cost so far, with this run's up to now."""
        with self._lock:
            if self._read_at is not None:
                passed_s = time.monotonic() - self._read_at
                self._read_at += passed_s
                self._ledger = Ledger(
                    wall_s=self._ledger.wall_s + passed_s,
                    gpu_hours=self._ledger.gpu_hours + passed_s * self.devices() / 3600,
                )
            return self._ledger

    @contextmanager
    def running(self, since: float | None = None) -> Iterator[None]:
        """Counts time and renews the ledger's file while the block runs.

        The count starts at `since`, by `time.monotonic`, or else now.
        """
        self._read_at, stopped = since or time.monotonic(), threading.Event()

        def renew() -> None:
            while not stopped.wait(_RENEWAL_S):
                self._write(socket.gethostname())

        renewer = threading.Thread(target=renew, daemon=True)
        renewer.start()
        try:
            self._write(socket.gethostname())
            yield
        finally:
            stopped.set()
            renewer.join()
            self._write(None)
            self._read_at = None

    def _write(self, writer: str | None) -> None:
        """Saves the cost so far, if the study exists. `writer` is this host, or None on leaving."""
        entry = self.read().model_copy(update={"writer": writer, "written_at": time.time()})
        if self._folder.holds_a_study():
            with suppress(OSError):  # a full disk is reported before the next trial
                entry.write(self._folder.ledger)
