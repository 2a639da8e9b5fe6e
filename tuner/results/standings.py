"""A study's trials, ranked."""

from dataclasses import dataclass
from functools import cached_property

from tuner.records import Measurement, Trial
from tuner.space.enumeration import is_in_space
from tuner.space.rules import Problem
from tuner.spec.job import Job


@dataclass(frozen=True)
class Measured:
    trial: Trial
    measurement: Measurement
    is_eligible: bool  # False if the spec has since been narrowed to leave it out


@dataclass(frozen=True)
class Standings:
    job: Job
    trials: tuple[Trial, ...]

    @cached_property
    def ranked(self) -> list[Measured]:
        """Fastest first, by tokens a second."""
        problem = Problem.of(self.job)
        measured = [
            Measured(trial, trial.measurement, is_in_space(trial.layout, problem))
            for trial in self.trials
            if trial.measurement
        ]
        return sorted(measured, key=lambda each: -each.measurement.tokens_per_s)

    @property
    def best(self) -> Measured | None:
        return next((each for each in self.ranked if each.is_eligible), None)
