"""What a search tells its listener. `Notice` and `Stepped` may come from any thread."""

from collections.abc import Callable
from dataclasses import dataclass

from tuner.logs.readings import Step
from tuner.records import Trial


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class TrialStarted:
    trial: Trial
    place: int  # in its phase, from 1
    budget: int


@dataclass(frozen=True)
class Stepped:
    trial: Trial
    step: Step


@dataclass(frozen=True)
class TrialEnded:
    trial: Trial


Event = Notice | TrialStarted | Stepped | TrialEnded
Listener = Callable[[Event], None]
