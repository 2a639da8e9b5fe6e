"""Runs rehearsals side by side, one rank on each device."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from tuner.command.launch import Launch
from tuner.dispatch.node.messages import Exited, Lost, NodeMessage, Output, Reported
from tuner.dispatch.trial.trial_logs import TrialLogs
from tuner.errors import TuneError
from tuner.knobs.layout import Layout
from tuner.rehearsal.launches import fullest_ranks, rehearsal_launch, shared_part
from tuner.rehearsal.reading import RankReader
from tuner.spec.job import Job
from tuner.store.rehearsals import Rehearsal


class DevicesLostError(TuneError):
    """The rehearsals were interrupted, or their node was lost. They have shown nothing."""


class Devices(Protocol):
    """A `Gang`, or this machine's devices. A message's rank is the index of its device."""

    interrupted: threading.Event

    @property
    def is_running(self) -> bool:
        """True while some launch has not finished."""

    def start(self, launch: Launch, solos: Sequence[Launch]) -> list[NodeMessage]:
        """Starts each of `solos` on a device of its own. `launch` is what they share."""

    def poll(self) -> list[NodeMessage]:
        """Waits briefly, and returns the new messages."""

    def stop(self) -> Iterable[NodeMessage]:
        """Ends what still runs, and yields its last messages."""


def rehearse(
    job: Job,
    layouts: Sequence[Layout],
    devices: Devices,
    count: int,
    log_folders: Mapping[Layout, Path] | None = None,
) -> list[Rehearsal]:
    """Rehearses the fullest stages of each layout, on `count` devices at a time."""
    ranks = [(layout, rank) for layout in layouts for rank in fullest_ranks(job, layout)]
    logs = {layout: TrialLogs(folder) for layout, folder in (log_folders or {}).items()}
    stages: list[Rehearsal] = []
    try:
        for first in range(0, len(ranks), count):
            stages += _at_once(job, ranks[first : first + count], devices, logs)
    finally:
        for each in logs.values():
            each.close(cited_rank=0)
    return [_worst([each for each in stages if each.layout == layout]) for layout in layouts]


def _at_once(
    job: Job,
    ranks: Sequence[tuple[Layout, int]],
    devices: Devices,
    logs: Mapping[Layout, TrialLogs],
) -> list[Rehearsal]:
    """Runs these ranks together. Unlike in a trial, one that fails does not end the others."""
    launches = [rehearsal_launch(job, layout, rank) for layout, rank in ranks]
    readers = [RankReader(job, layout) for layout, _ in ranks]

    def handle(messages: Iterable[NodeMessage]) -> None:
        for message in messages:
            match message:
                case Output(device, data):
                    readers[device].feed(data)
                    layout, rank = ranks[device]
                    if layout in logs:
                        logs[layout].write(rank, data)
                case Reported(device, report):
                    readers[device].take(report)
                case Exited(device, status):
                    readers[device].status = status
                case Lost(reason):
                    raise DevicesLostError(reason)

    handle(devices.start(shared_part(launches), launches))
    while devices.is_running and not devices.interrupted.is_set():
        handle(devices.poll())
        is_one_overdue = any(each.status is None for each in readers)
        if is_one_overdue and not any(each.is_awaited for each in readers):
            break
    handle(devices.stop())
    if devices.interrupted.is_set():
        raise DevicesLostError("they were interrupted")
    return [each.result() for each in readers]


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
