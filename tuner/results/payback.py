"""When a study's winner has saved what the study cost."""

from dataclasses import dataclass
from typing import Self

from tuner.results.ranking import Ranking
from tuner.spec.units import span
from tuner.store.ledger import Ledger

_LEAST_SPEEDUP = 1.001  # less is rounding


def study_gpu_hours(ranking: Ranking, spent: Ledger) -> float:
    """The study's GPU-hours: the ledger's total, or its trials' sum if that is more."""
    in_trials_s = sum((t.result and t.result.wall_s) or 0 for t in ranking.trials)
    return max(spent.gpu_hours, in_trials_s * ranking.job.gpus / 3600)


@dataclass(frozen=True)
class Payback:
    """What the winner saves against the baseline, the user's present layout."""

    hours: float  # of training with the winner, until it has saved the study's cost
    net_gpu_hours: float | None  # over the whole run, less that cost; None if its length is unknown

    @classmethod
    def of(cls, ranking: Ranking, spent: Ledger) -> Self | None:
        """None unless the study found the winner faster than the baseline."""
        verdict, job = ranking.verdict, ranking.job
        if not (verdict and verdict.speedup and verdict.speedup.value > _LEAST_SPEEDUP):
            return None
        cost, saved_an_hour = study_gpu_hours(ranking, spent), verdict.speedup.value - 1
        net = None
        if samples := job.spec.run_samples:
            run_s = samples * job.spec.tokens_per_sample / verdict.winner.tokens_per_s.value
            net = run_s / 3600 * job.gpus * saved_an_hour - cost
        return cls(cost / job.gpus / saved_an_hour, net)

    def told_in(self, unit: str) -> str:
        """Says it in a sentence or two. `unit` is what the devices' time is counted in."""
        text = f"The study is paid back after {span(self.hours)} of training"
        if self.net_gpu_hours is None:
            return f"{text}."
        if self.net_gpu_hours < 0:
            return f"{text}, which is longer than the run."
        return f"{text}. The whole run saves {self.net_gpu_hours:,.1f} {unit} beyond that."
