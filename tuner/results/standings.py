"""A study's trials, ranked."""

from dataclasses import dataclass
from functools import cached_property

from tuner.records import Trial
from tuner.results.entrants import Entrant, entrants_of
from tuner.results.final import Final, contenders
from tuner.results.verdict import Verdict, verdict_of
from tuner.spec.job import Job


@dataclass(frozen=True)
class Standings:
    job: Job
    trials: tuple[Trial, ...]

    @cached_property
    def ranked(self) -> list[Entrant]:
        return entrants_of(self.job, self.trials)

    @cached_property
    def final(self) -> Final:
        return Final.of(self.ranked, self.job.spec.final)

    @cached_property
    def verdict(self) -> Verdict | None:
        return verdict_of(self.final)

    @property
    def leader(self) -> Entrant | None:
        """In the search, where a figure may be extrapolated."""
        return next(iter(contenders(self.ranked)), None)

    @property
    def to_beat(self) -> float | None:
        """In tokens a second."""
        leader = self.leader
        return leader.measurement.tokens_per_s if leader and leader.has_headroom else None

    @property
    def best(self) -> Trial | None:
        """The winner; until there is one, the fastest trial that ran the full batch."""
        if self.verdict:
            return self.verdict.winner.trial
        measured = {
            trial: trial.measurement.tokens_per_s
            for entrant in contenders(self.ranked)
            for trial in (entrant.trial, *entrant.repeats)
            if trial.measurement and trial.measurement.source == "measured"
        }
        return max(measured, key=measured.__getitem__, default=None)

    def figures_of(self, trial: Trial) -> str:
        """The winner's are those of all its runs in the final."""
        winner = self.verdict and self.verdict.winner
        return str(winner if winner and winner.trial == trial else trial.measurement)
