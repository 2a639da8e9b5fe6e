"""Real trials, each on a gang of its own, as many at once as the cluster has room for.

A gang is the set of devices that runs one trial at a time, and later trials reuse it. It is
"placed" while it holds its devices.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from tuner.adapters.base import Trainer
from tuner.dispatch.base import OnStep
from tuner.dispatch.ray.cluster import Cluster
from tuner.dispatch.ray.gang import RayGang
from tuner.dispatch.ray.gang_allocator import GangAllocator
from tuner.dispatch.survey import Survey
from tuner.dispatch.trial.runner import TrialRunner
from tuner.errors import InputError, Notify
from tuner.logs.readings import Step
from tuner.measure.rule import Terms
from tuner.records import INTERRUPTED, Outcome, Phase, Result, Trial
from tuner.spec.job import Job, Request
from tuner.store.folder import StudyFolder

_GROW_RETRY_S = 15.0  # between tries to find more devices
_SIGNAL_LAG_S = 1.0  # a scheduler may end the ranks just before it tells the driver
_CLOSING_S = 20.0
T = TypeVar("T")


class RayDispatcher:
    """Runs trials on Ray, each on its own gang and thread.

    A gang is idle, running or being placed. Only the caller's thread moves gangs between these
    states; a busy gang belongs to its background thread.
    """

    def __init__(
        self,
        request: Request,
        cluster: Cluster,
        trainer: Trainer,
        study: StudyFolder,
        notify: Notify,
    ) -> None:
        self.request, self._trainer, self._study, self._notify = request, trainer, study, notify
        self._allocator = GangAllocator(request, cluster, trainer, notify)
        self._idle: list[RayGang] = []
        self._running: dict[RayGang, Future[Any]] = {}
        self._placing: dict[RayGang, Future[bool]] = {}
        self._next_grow_at = 0.0
        self._has_trained = False  # a mistake in the command should cost one gang, not all

    def survey(self) -> Survey:
        """Places the first gang, and returns what a survey found on its devices.

        Call it once, before any trial starts.
        """
        self._idle.append(gang := self._allocator.new_gang())
        self._allocator.recruit(gang, is_needed=True)
        assert self._allocator.first is not None
        return self._allocator.first

    def devices(self) -> int:
        """Returns the number of devices that the gangs hold now."""
        gangs = (*self._idle, *tuple(self._running), *tuple(self._placing))
        return self.request.gpus * sum(gang.is_placed for gang in gangs)

    def has_room(self, phase: Phase, wanted: int) -> bool:
        """Returns whether a healthy gang is idle, and starts placing more for `wanted` trials.

        In the `confirm` phase, which measures the best layouts again, it keeps only one idle gang.
        """
        self._collect()
        if phase == "confirm":  # finalists take turns on the same devices, with no neighbour
            for gang in self._placing if self._idle else ():
                gang.interrupted.set()
            while len(self._idle) > 1:
                self._idle.pop().release()
        self._grow(wanted if phase == "search" else 1)
        while self._idle and (trouble := self._idle[0].trouble()):
            self._idle.pop(0).release()
            self._allocator.note(trouble)
        return bool(self._idle)

    def start(self, trial: Trial, terms: Terms, on_step: OnStep) -> Future[Result]:
        """Starts a trial on an idle gang. `has_room` must have returned True."""
        return self.lend(partial(self._run, trial, terms, on_step))

    def lend(self, work: Callable[[RayGang], T]) -> Future[T]:
        """Starts any work on an idle gang. `has_room` must have returned True."""
        gang = self._idle[0]
        self._running[gang] = in_background(partial(work, gang))
        return self._running[self._idle.pop(0)]

    def interrupt(self) -> None:
        """Tells every running trial and every pending placement to end soon."""
        for gang in (*self._running, *self._placing):
            gang.interrupted.set()

    def close(self) -> None:
        """Interrupts all work, waits a limited time for it, and releases every gang."""
        self.interrupt()
        wait(self._running.values(), _CLOSING_S)
        wait(self._placing.values(), _CLOSING_S)
        for gang in (*self._idle, *self._running, *self._placing):
            gang.release()

    def _run(self, trial: Trial, terms: Terms, on_step: OnStep, gang: RayGang) -> Result:
        """Runs one trial, and records what its outcome says about the gang's nodes."""

        def note_step(step: Step) -> None:
            self._has_trained = True
            on_step(step)

        assert self._allocator.first is not None
        job = Job.of(self.request, self._allocator.first.hardware)
        result = TrialRunner(gang, self._trainer, job, self._study).run(trial, terms, note_step)
        lag_s = _SIGNAL_LAG_S if result.outcome is Outcome.INFRA else 0
        if result.outcome is not Outcome.OK and gang.interrupted.wait(lag_s):
            return replace(INTERRUPTED, wall_s=result.wall_s, hosts=result.hosts)
        self._has_trained |= result.outcome.policy.state == "pruned"
        if result.outcome is Outcome.OK:
            self._allocator.health.note_success(gang.nodes, trial.layout)
        elif result.blamed and gang.blamed:
            crashed = None if result.outcome is Outcome.INFRA else trial.layout
            self._allocator.health.note_failure(gang.blamed, crashed)
            if self._allocator.should_move(gang):
                gang.release()
        return result

    def _collect(self) -> None:
        """Makes idle each gang whose trial or placement has ended, if it is still usable."""
        for gang in [gang for gang, work in self._running.items() if work.done()]:
            del self._running[gang]
            if gang.is_placed:
                self._idle.append(gang)
            else:
                self._next_grow_at = 0
        for gang in [gang for gang, work in self._placing.items() if work.done()]:
            if self._finish_placing(gang) and not gang.interrupted.is_set():
                self._idle.append(gang)
            else:
                gang.release()
                self._next_grow_at = max(self._next_grow_at, time.monotonic() + _GROW_RETRY_S)

    def _finish_placing(self, gang: RayGang) -> bool:
        """Returns whether a gang's placement succeeded. Raises its error if no gang is left."""
        try:
            return self._placing.pop(gang).result()
        except InputError as error:
            gang.release()
            if not (self._idle or self._running or self._placing):
                raise
            if not gang.interrupted.is_set():
                self._notify(f"Running no more trials at once: {error}")
                self._next_grow_at = float("inf")
            return False

    def _grow(self, wanted: int) -> None:
        """Starts placing gangs until `wanted` are idle or on their way, as room allows."""
        ready = len(self._idle) + len(self._placing)
        if not (ready or self._running):
            self._place_in_background(is_needed=True)
        elif wanted > ready and self._has_trained and time.monotonic() >= self._next_grow_at:
            more = min(wanted - ready, self._allocator.room() - ready - len(self._running))
            for _ in range(more):
                self._place_in_background(is_needed=False)
            if more <= 0:
                self._next_grow_at = time.monotonic() + _GROW_RETRY_S

    def _place_in_background(self, *, is_needed: bool) -> None:
        """Starts placing a new gang in a thread. Only one that `is_needed` waits for devices."""
        gang = self._allocator.new_gang()
        place = partial(self._allocator.recruit, gang, is_needed=is_needed)
        self._placing[gang] = in_background(place)


def in_background(work: Callable[[], T]) -> Future[T]:
    """Runs `work` in a daemon thread.

    An executor's threads would keep an interrupted program from exiting.
    """
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
