"""The files of a study, and the lock that gives it one writer."""

import errno
import fcntl
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from pydantic import ValidationError

from tuner.errors import InputError
from tuner.records import Trial
from tuner.spec.job import Job
from tuner.store.files import replace_keeping, write_atomically
from tuner.store.migration import migrated_job

FORMAT = 1
_JOBS_MARK = ".tune"
_RESERVE_BYTES = 2**18


@dataclass(frozen=True)
class StudyFolder:
    """The folder of one study, and the paths in it."""

    path: Path

    @classmethod
    def default_for(cls, spec_name: str, gpus: int) -> "StudyFolder":
        """The folder that a study gets without `--study`: runs/NAME-Ngpu."""
        safe_name = re.sub(r"[^\w.+-]+", "-", spec_name).strip(".-")[:60] or "study"
        return cls(Path("runs", f"{safe_name}-{gpus}gpu"))

    @property
    def journal(self) -> Path:
        """Optuna's journal, which holds the trials."""
        return self.path / "journal.log"

    @property
    def settings(self) -> Path:
        """The file that holds the job: its spec, options and hardware."""
        return self.path / "study.json"

    @property
    def script(self) -> Path:
        """The launch script of the best layout."""
        return self.path / "launch.sh"

    @property
    def ledger(self) -> Path:
        """The file that holds the wall time and GPU-hours spent."""
        return self.path / "spent.json"

    @property
    def imported(self) -> Path:
        """The file that holds runs measured elsewhere."""
        return self.path / "imported.json"

    @property
    def rehearsals(self) -> Path:
        """The file that holds what rehearsals have shown."""
        return self.path / "rehearsals.json"

    @property
    def jobs(self) -> Path:
        """The folder for the scripts and logs of submitted jobs."""
        return self.path / "jobs"

    @property
    def reserve(self) -> Path:
        """A file that holds disk space, and is deleted when a result would not fit."""
        return self.path / ".reserve"

    @property
    def _lock(self) -> Path:
        return self.path / ".lock"

    @property
    def _digests(self) -> Path:
        """The file that lists the SHA-256 of each output written, which shows later edits."""
        return self.path / ".launch.sha256"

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

    def refuse_if_taken(self) -> None:
        """Raises `InputError` if a new study here could overwrite files that are not tune's."""
        is_ours = self.holds_a_study() or self._is_submitted() or self.imported.exists()
        if is_ours or not self.path.exists():
            return
        if not self.path.is_dir() or any(not e.name.startswith(".") for e in self.path.iterdir()):
            raise InputError(f"{self.path} is not a study and not empty. Give another --study.")

    def new_job_script(self) -> Path:
        """Returns an unused path for a job script, and marks the folder as this study's."""
        self.jobs.mkdir(parents=True, exist_ok=True)
        (self.jobs / _JOBS_MARK).touch()
        return next(path for n in count(1) if not (path := self.jobs / f"job-{n}.sh").exists())

    def _is_submitted(self) -> bool:
        """True if a scheduler's job script has been written for this study."""
        return (self.jobs / _JOBS_MARK).exists()

    def keep_reserve(self) -> None:
        """Writes the `reserve` file, if it is missing."""
        if not self.reserve.exists():
            write_atomically(self.reserve, os.urandom(_RESERVE_BYTES // 2).hex())

    def read_job(self) -> Job:
        """Reads the stored job, or raises an `InputError` that says why it cannot."""
        if not self.holds_a_study() and self._is_submitted():
            raise InputError(f"{self.path} has not started yet. Its jobs' logs go to {self.jobs}.")
        if not self.holds_a_study() and self.imported.exists():
            raise InputError(f"{self.path} has only imported runs. Give it to `tune run --study`.")
        if not self.holds_a_study():
            raise InputError(
                f"{self.path} is not a study: it has no {self.settings.name}. "
                "`tune run` makes one, under runs/ by default."
            )
        try:
            stored = json.loads(self.settings.read_bytes())
            if stored["format"] != FORMAT:
                raise InputError(
                    f"{self.settings} has format {stored['format']}, and this tune reads format "
                    f"{FORMAT}. Upgrade tune to open it."
                )
            return migrated_job(stored["job"])
        except ValidationError as error:
            first = error.errors()[0]
            problem = f"job.{'.'.join(map(str, first['loc']))}: {first['msg']}"
        except (ValueError, KeyError, TypeError) as error:
            problem = f"{type(error).__name__}: {error}"
        raise InputError(f"{self.settings} is damaged ({problem}). Fix it or restore a copy.")

    def write_job(self, job: Job) -> None:
        """Stores the job, with the version of the format."""
        stored = {"format": FORMAT, "job": job.model_dump(mode="json")}
        write_atomically(self.settings, json.dumps(stored, indent=2) + "\n")

    def write_script(self, text: str) -> Path | None:
        """Writes the launch script. Returns a copy of the old one, if the user had edited it."""
        return self.write_output(self.script, text, executable=True)

    def write_output(self, path: Path, text: str, *, executable: bool = False) -> Path | None:
        """Writes a file, and returns the path of a copy of the old one, if it kept one.

        It keeps a copy unless this study wrote the old file and nobody has edited it.
        """
        label = "edited" if path.resolve() == self.script.resolve() else "kept"
        return replace_keeping(path, text, self._digests, label, executable=executable)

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
