"""Optuna's journal file, made safe against `kill -9` and a full disk."""

import os
from pathlib import Path
from typing import Any

from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.storages.journal._file import BaseJournalFileLock


class _NoLock(BaseJournalFileLock):
    """Optuna's lock is a file that a killed process leaves behind. A study has one writer."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


class _SelfMendingBackend(JournalFileBackend):
    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        # A record appended to a torn line would be lost, and the next would break the study.
        with Path(self._file_path).open("rb+") as file:
            if file.seek(0, os.SEEK_END):
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":
                    file.seek(0)
                    file.truncate(file.read().rfind(b"\n") + 1)
        super().append_logs(logs)


def open_journal(path: Path) -> JournalStorage:
    return JournalStorage(_SelfMendingBackend(str(path.absolute()), lock_obj=_NoLock()))
