"""Runs rehearsals side by side, one rank on each device."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from tuner.adapters.registry import trainer_of
from tuner.dispatch.gang import Gang
from tuner.dispatch.trial.recorder import Recorder
from tuner.dispatch.trial.supervise import follow
from tuner.dispatch.trial.trial_logs import TrialLogs
from tuner.errors import TuneError
from tuner.knobs.layout import Layout
from tuner.rehearsal.launches import fullest_ranks, rehearsal_launch, shared_part
from tuner.rehearsal.reading import rehearsal_of
from tuner.spec.job import Job
from tuner.store.rehearsals import Rehearsal


class DevicesLostError(TuneError):
    """The rehearsals were interrupted, or their node was lost. They have shown nothing."""


def rehearse(
    job: Job, layouts: Sequence[Layout], gang: Gang, folders: Mapping[Layout, Path] | None = None
) -> list[Rehearsal]:
    """Rehearses the fullest stages of each layout, a gang at a time. `folders` take the logs."""
    ranks = [(layout, rank) for layout in layouts for rank in fullest_ranks(job, layout)]
    stages: list[Rehearsal] = []
    for first in range(0, len(ranks), gang.size):
        stages += _at_once(job, ranks[first : first + gang.size], gang, folders)
    return [_worst([each for each in stages if each.layout == layout]) for layout in layouts]


def _at_once(
    job: Job, ranks: Sequence[tuple[Layout, int]], gang: Gang, folders: Mapping[Layout, Path] | None
) -> list[Rehearsal]:
    """Runs these ranks together. Unlike in a trial, one that fails does not end the others."""
    launches = [rehearsal_launch(job, layout, rank) for layout, rank in ranks]
    logs = [TrialLogs(folders[layout], rank) if folders else None for layout, rank in ranks]
    new_reader = partial(trainer_of(job.spec).reader, job.spec)
    runs = [Recorder(gang, job.spec.trial, new_reader, each) for each in logs]
    follow(gang, runs, shared_part(launches), launches)
    for each in filter(None, logs):
        each.close(cited_rank=0)
    if lost := runs[0].lost:
        raise DevicesLostError(lost.reason)
    if gang.interrupted.is_set():
        raise DevicesLostError("they were interrupted")
    ended = zip(ranks, runs, launches, strict=True)
    return [rehearsal_of(job, layout, run, launch) for (layout, _), run, launch in ended]


def _worst(stages: Sequence[Rehearsal]) -> Rehearsal:
    """A layout's rehearsal. One stage out of memory settles it; else every stage must have run."""
    for outcome in ("oom", "failed"):
        if found := next((each for each in stages if each.outcome == outcome), None):
            return found
    highest = {
        name: max(filter(None, (getattr(each, name) for each in stages)), default=None)
        for name in ("mem_alloc_mib", "mem_reserved_mib", "compute_s")
    }
    return stages[0].model_copy(update=highest)
