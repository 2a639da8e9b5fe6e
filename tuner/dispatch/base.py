"""The interface between the search loop and whatever runs its trials."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from tuner.logs.readings import Step
from tuner.measure.rule import Terms
from tuner.records import Outcome, Phase, Result, Trial

OnStep = Callable[[Step], None]


@dataclass(frozen=True)
class Failure:
    """Why a launch failed."""

    outcome: Outcome
    cause: str
    rank: int  # the rank whose log shows the cause
    is_suspected: bool = False  # out of memory is likely, but no allocator has said so


class Dispatcher(Protocol):
    """Runs trials for the search loop."""

    def has_room(self, phase: Phase, wanted: int) -> bool:
        """Returns whether a trial of this phase can start now, and raises if none ever can.

        `wanted` is how many trials the caller would start now; it begins to reserve their devices.
        """

    def start(self, trial: Trial, terms: Terms, on_step: OnStep) -> Future[Result]:
        """Starts a trial, once `has_room` has returned True.

        `on_step` is called for each training step, maybe from another thread. A trial that fails
        gives a `Result` too, not an exception.
        """

    def interrupt(self) -> None:
        """Makes every running trial end soon."""


class SerialDispatcher(ABC):
    """A dispatcher whose trials have ended by the time that `start` returns."""

    @abstractmethod
    def run(self, trial: Trial) -> Result:
        """Runs a trial to its end."""

    def has_room(self, phase: Phase, wanted: int) -> bool:
        """Returns True, as no trial is ever left running."""
        return True

    def start(self, trial: Trial, terms: Terms, on_step: OnStep) -> Future[Result]:
        """Runs the trial and returns a future that is already done."""
        ended = Future[Result]()
        ended.set_result(self.run(trial))
        return ended

    def interrupt(self) -> None:
        """Does nothing, as no trial runs in the background."""
        return
