"""What rehearsals have shown. They are no trials, so they stay out of the journal."""

from collections.abc import Sequence
from typing import Literal

from pydantic import PositiveFloat

from tuner.errors import InputError
from tuner.knobs.layout import Layout
from tuner.spec.fields import Frozen
from tuner.spec.job import Job
from tuner.store.compatibility import refuse_changes
from tuner.store.files import JsonFile
from tuner.store.folder import StudyFolder


class Rehearsal(Frozen):
    """One layout's rehearsal. Each figure is the highest of the stages that were rehearsed."""

    layout: Layout
    outcome: Literal["ok", "oom", "failed"]  # one that failed says nothing about its layout
    mem_alloc_mib: PositiveFloat | None = None
    mem_reserved_mib: PositiveFloat | None = None
    compute_s: PositiveFloat | None = None  # of a whole step, with no transfer and no bubble
    cause: str | None = None
    is_trusted: bool = True  # one that is not rules nothing out

    def __str__(self) -> str:
        if self.outcome == "ok":
            return f"{self.mem_alloc_mib:,.1f} MiB at the peak"
        return "out of memory" if self.outcome == "oom" else f"nothing learned: {self.cause}"


class _Rehearsals(JsonFile):
    fix = "Upgrade tune, or remove it to rehearse again."
    rehearsals: tuple[Rehearsal, ...] = ()


def read_rehearsals(folder: StudyFolder) -> tuple[Rehearsal, ...]:
    """Reads the study's rehearsals, in the order in which they ran."""
    return _Rehearsals.read(folder.rehearsals).rehearsals


def drop_if_stale(folder: StudyFolder, job: Job) -> None:
    """Forgets the rehearsals of a stored job that differs from `job`, as one with no trial may."""
    if folder.rehearsals.exists() and folder.holds_a_study():
        try:
            refuse_changes(folder, folder.read_job(), job)
        except InputError:
            folder.rehearsals.unlink()


def write_rehearsals(folder: StudyFolder, rehearsals: Sequence[Rehearsal]) -> None:
    """Stores all of a study's rehearsals. The caller holds the study's lock."""
    _Rehearsals(rehearsals=tuple(rehearsals)).write(folder.rehearsals, is_terse=True)
