"""The dispatcher seam."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from tuner.logs.readings import Step
from tuner.records import Outcome, Phase, Result, StopHints, Trial

OnStep = Callable[[Step], None]


@dataclass(frozen=True)
class Failure:
    outcome: Outcome
    cause: str
    rank: int  # whose log shows it
    is_suspected: bool = False


class Dispatcher(Protocol):
    def has_room(self, phase: Phase, wanted: int) -> bool:
        """Whether a trial can start now. It prepares for `wanted`, and raises if none ever can."""

    def start(self, trial: Trial, hints: StopHints, on_step: OnStep) -> Future[Result]:
        """A trial that fails is a result too."""

    def interrupt(self) -> None:
        """Makes every running trial end soon."""


class SerialDispatcher(ABC):
    """A dispatcher whose trials have ended by the time that `start` returns."""

    @abstractmethod
    def run(self, trial: Trial) -> Result: ...

    def has_room(self, phase: Phase, wanted: int) -> bool:
        return True

    def start(self, trial: Trial, hints: StopHints, on_step: OnStep) -> Future[Result]:
        ended = Future[Result]()
        ended.set_result(self.run(trial))
        return ended

    def interrupt(self) -> None:
        return
