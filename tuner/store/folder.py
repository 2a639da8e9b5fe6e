"""The files of a study, and the lock that gives it one writer."""

import errno
import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator

from tuner.errors import InputError
from tuner.records import Trial
from tuner.spec.job import Job
from tuner.store.files import JsonFile, write_atomically
from tuner.store.migration import migrated_job

_RESERVE_BYTES = 2**18
_LARGEST_OUTPUT_BYTES = 2**28


class _Settings(JsonFile):
    fix = "Fix it or restore a copy."
    job: Annotated[Job, BeforeValidator(migrated_job)]


class StudyFolder:
    """The folder of one study, and the paths in it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal = path / "journal.log"  # Optuna's, which holds the trials
        self.settings = path / "study.json"  # the job: its spec, options and hardware
        self.script = path / "launch.sh"  # of the best layout
        self.ledger = path / "spent.json"  # the wall time and GPU-hours spent
        self.imported = path / "imported.json"  # runs measured elsewhere
        self.rehearsals = path / "rehearsals.json"  # what rehearsals have shown
        self.jobs = path / "jobs"  # the scripts and logs of submitted jobs
        self.reserve = path / ".reserve"  # disk space, which is freed when a result would not fit
        self._submitted = self.jobs / ".tune"  # exists once a job script has been written
        self._lock = path / ".lock"
        self._digests = path / ".launch.sha256"  # of each output written, to show later edits

    @classmethod
    def default_for(cls, spec_name: str, gpus: int) -> "StudyFolder":
        """The folder that a study gets without `--study`: runs/NAME-Ngpu."""
        safe_name = re.sub(r"[^\w.+-]+", "-", spec_name).strip(".-")[:60] or "study"
        return cls(Path("runs", f"{safe_name}-{gpus}gpu"))

    def trial(self, number: int) -> Path:
        """The folder for one trial's script and logs."""
        return self.path / "trials" / f"{number:04}"

    def rehearsal(self, number: int) -> Path:
        """The folder for one rehearsal's logs."""
        return self.path / "rehearsals" / f"{number:04}"

    def log_of(self, trial: Trial) -> Path | None:
        """The log file that the trial's result names, if any."""
        name = trial.result and trial.result.log
        return self.trial(trial.number) / name if name else None

    def holds_a_study(self) -> bool:
        """True if a study has begun here."""
        return self.settings.exists()

    def has_only_imports(self) -> bool:
        """True if runs were imported here, and no search has begun."""
        return self.imported.exists() and not self.holds_a_study()

    def refuse_if_taken(self) -> None:
        """Raises `InputError` if a new study here could overwrite files that are not tune's."""
        is_ours = self.holds_a_study() or self._submitted.exists() or self.imported.exists()
        if is_ours or not self.path.exists():
            return
        if not self.path.is_dir() or any(not e.name.startswith(".") for e in self.path.iterdir()):
            raise InputError(f"{self.path} is not a study and not empty. Give another --study.")

    def new_job_script(self) -> Path:
        """Returns an unused path for a job script, and marks the folder as this study's."""
        self.jobs.mkdir(parents=True, exist_ok=True)
        self._submitted.touch()
        return next(path for n in count(1) if not (path := self.jobs / f"job-{n}.sh").exists())

    def keep_reserve(self) -> None:
        """Writes the `reserve` file, if it is missing."""
        if not self.reserve.exists():
            write_atomically(self.reserve, os.urandom(_RESERVE_BYTES // 2).hex())

    def read_job(self) -> Job:
        """Reads the stored job, or raises an `InputError` that says why it cannot."""
        if self.holds_a_study():
            return _Settings.read(self.settings).job
        if self._submitted.exists():
            raise InputError(f"{self.path} has not started yet. Its jobs' logs go to {self.jobs}.")
        if self.imported.exists():
            raise InputError(f"{self.path} has only imported runs. Give it to `tune run --study`.")
        raise InputError(
            f"{self.path} is not a study: it has no {self.settings.name}. "
            "`tune run` makes one, under runs/ by default."
        )

    def write_job(self, job: Job) -> None:
        """Stores the job as it is."""
        _Settings.model_construct(job=job).write(self.settings)

    def write_script(self, text: str) -> Path | None:
        """Writes the launch script. Returns a copy of the old one, if the user had edited it."""
        return self.write_output(self.script, text, executable=True)

    def write_output(self, path: Path, text: str, *, executable: bool = False) -> Path | None:
        """Writes a file, and returns the path of a copy of the old one, if it kept one.

        It keeps a copy unless this study wrote the old file and nobody has edited it.
        """
        digest, copy = hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest(), None
        ours = self._digests.read_text(errors="replace").split() if self._digests.exists() else []
        if path.exists() and _digest_of(path) not in (digest, *ours):
            label = "edited" if path.resolve() == self.script.resolve() else "kept"
            names = (path.with_name(f"{path.stem}.{label}-{n}{path.suffix}") for n in count(1))
            copy = next(name for name in names if not os.path.lexists(name))
            try:
                copy.hardlink_to(path)  # needs no room, however large the file
            except OSError:
                shutil.copy2(path, copy)
        if digest not in ours:
            # In a study that is only readable, the next write makes a needless copy.
            with suppress(OSError), self._digests.open("a") as file:
                file.write(f"{digest}\n")
        write_atomically(path, text, executable=executable)
        return copy

    def is_own_record(self, path: Path) -> bool:
        """True if `path` is one of the study's own records, which no output may replace."""
        own = (self.journal, self.settings, self.ledger, self.imported, self._digests, self._lock)
        return path.resolve() in map(Path.resolve, (*own, self.rehearsals))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the writer's lock for the block, or raises `InputError` if it cannot be had.

        It is a POSIX lock: it works over NFS, and ends with this process however that ends.
        """
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        with self._lock.open("ab") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    raise InputError(
                        f"{self.path} is on a file system without locks ({error.strerror}). "
                        "Give a --study on another."
                    ) from None
                raise self.in_use() from None
            try:
                yield
            finally:
                if not self.holds_a_study():  # it never began, so it leaves nothing
                    with suppress(OSError):
                        self._lock.unlink()
                        for folder in made:
                            folder.rmdir()

    def in_use(self, where: str = "") -> InputError:
        """Returns the error for a study that another tune is running.

        `where` is put after the path, as in " on node3".
        """
        return InputError(
            f"another tune is running {self.path}{where}. Watch it with `tune status`, "
            "or give another --study."
        )

    def is_locked(self) -> bool:
        """True if another process holds the lock.

        Never ask while holding the lock: closing the file would release it.
        """
        with suppress(FileNotFoundError), self._lock.open("rb") as file:
            try:
                os.lockf(file.fileno(), os.F_TEST, 0)
            except OSError as error:
                return error.errno in (errno.EACCES, errno.EAGAIN)
        return False


def _digest_of(path: Path) -> str | None:
    """The file's SHA-256, or None if it is unreadable or too large to be an output of tune's."""
    with suppress(OSError), path.open("rb") as file:
        if path.stat().st_size <= _LARGEST_OUTPUT_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return None
