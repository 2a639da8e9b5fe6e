"""The dispatcher seam."""

from collections.abc import Callable
from typing import Protocol

from tuner.logs.readings import Step
from tuner.records import Result, Trial


class Dispatcher(Protocol):
    def run(self, trial: Trial, to_beat: float | None, on_step: Callable[[Step], None]) -> Result:
        """A trial that fails is a result too. One far below `to_beat` tokens/s may end early."""
