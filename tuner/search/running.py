"""The trials under way and their events. However the search ends, each trial is recorded."""

import secrets
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from typing import Self

from tuner.dispatch.base import Dispatcher
from tuner.logs.readings import Step
from tuner.measure.rule import Terms
from tuner.records import INTERRUPTED, Result, Trial
from tuner.store.study import Study

_STOPPING_S = 20.0  # Slurm allows 30 between SIGTERM and SIGKILL


@dataclass(frozen=True)
class Stage:
    """What the study is doing from now on, whenever no trial runs."""

    name: str


BETWEEN_TRIALS = Stage("getting the next trial and its devices ready")


@dataclass(frozen=True)
class TrialStarted:
    """A trial has started, as number `place` in its phase. A search has `budget` at most."""

    trial: Trial
    place: int  # from 1
    budget: int
    terms: Terms


@dataclass(frozen=True)
class Stepped:
    """A running trial has logged a step."""

    trial: Trial
    step: Step


@dataclass(frozen=True)
class TrialEnded:
    """A trial has ended, and its result is recorded."""

    trial: Trial


Event = str | Stage | TrialStarted | Stepped | TrialEnded  # text is a notice for the user
Listener = Callable[[Event], None]  # a notice and `Stepped` may come from any thread


class RunningTrials:
    """The trials under way. Leaving the block interrupts those that remain, and records them."""

    def __init__(self, study: Study, dispatcher: Dispatcher, emit: Listener) -> None:
        self._study, self._dispatcher, self._emit = study, dispatcher, emit
        self._trials: dict[Trial, Future[Result] | None] = {}
        self._invocation = f"{time.strftime('%Y-%m-%dT%H:%M:%S')}-{secrets.token_hex(3)}"

    def __len__(self) -> int:
        return len(self._trials)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._trials:
            return
        self._dispatcher.interrupt()
        wait(filter(None, self._trials.values()), _STOPPING_S)
        for trial, work in self._trials.items():
            has_result = work is not None and work.done() and not work.exception()
            self._finish(trial, work.result() if work and has_result else INTERRUPTED)

    def start(self, started: TrialStarted) -> None:
        """Announces the trial and hands it to the dispatcher."""
        trial = started.trial
        self._trials[trial] = None
        self._emit(started)
        self._trials[trial] = self._dispatcher.start(
            trial, started.terms, lambda step: self._emit(Stepped(trial, step))
        )

    def collect(self, wait_s: float) -> list[Trial]:
        """Waits up to `wait_s` for a trial to end, then records and returns those that have."""
        # A future that never ends makes this wait also while no trial runs.
        wait([Future(), *filter(None, self._trials.values())], wait_s, FIRST_COMPLETED)
        ended = []
        for trial, work in list(self._trials.items()):
            if work and work.done():
                ended.append(self._finish(trial, work.result()))
                del self._trials[trial]
                self._emit(TrialEnded(ended[-1]))
        return ended

    def _finish(self, trial: Trial, result: Result) -> Trial:
        """Stores the result, marked with this run of tune, and returns the trial with it."""
        result = replace(result, invocation=self._invocation)
        self._study.finish(trial.number, result)
        return replace(trial, result=result)
