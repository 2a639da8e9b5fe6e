"""Optuna's journal file, made safe against `kill -9` and a full disk."""

import errno
import os
from typing import Any, cast

from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from tuner.store.folder import StudyFolder


class _NoLock:
    """Optuna's lock is a file that a killed process leaves behind. A study has one writer."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


class _SelfMendingBackend(JournalFileBackend):
    def __init__(self, folder: StudyFolder) -> None:
        self._folder, self._path = folder, folder.journal.absolute()
        super().__init__(str(self._path), lock_obj=cast(Any, _NoLock()))

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        whole = self._cut_torn_line()
        try:
            super().append_logs(logs)
        except OSError as error:
            error.filename = str(self._folder.journal)
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._folder.reserve.exists():
                raise
            self._folder.reserve.unlink()
            os.truncate(self._path, whole)
            self.append_logs(logs)

    def _cut_torn_line(self) -> int:
        """A record appended to a torn line would be lost, and the next would break the study."""
        with self._path.open("rb+") as file:
            if size := file.seek(0, os.SEEK_END):
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":
                    file.seek(0)
                    size = file.truncate(file.read().rfind(b"\n") + 1)
        return size


def open_journal(folder: StudyFolder) -> JournalStorage:
    return JournalStorage(_SelfMendingBackend(folder))
