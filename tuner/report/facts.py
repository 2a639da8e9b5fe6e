"""The figures that a report leads with."""

from dataclasses import dataclass

from tuner.cost.calibration import fitted
from tuner.cost.cases import Case, setting_of_job
from tuner.cost.forecast import Forecast
from tuner.records import Measurement, Trial
from tuner.results.ranking import Ranking
from tuner.results.verdict import Interval
from tuner.store.ledger import Ledger


@dataclass(frozen=True)
class Facts:
    ranking: Ranking
    best: Trial
    measured: Measurement
    spent: Ledger
    amount: float  # of tokens, or samples, to train on

    @property
    def speed(self) -> Interval:
        if verdict := self.ranking.verdict:
            return verdict.winner.tokens_per_s
        return Interval(self.measured.sustained_per_s, None, None)

    @property
    def step_s(self) -> float:
        return self.measured.tokens_per_step / self.speed.value

    @property
    def speedup(self) -> Interval | None:
        return self.ranking.verdict.speedup if self.ranking.verdict else None

    @property
    def tflops(self) -> float | None:
        """Of the model, for each device."""
        job = self.ranking.job
        model = job.spec.model
        if model is None:
            return None
        return model.architecture.flops * self.best.layout.gbs / self.step_s / job.gpus / 1e12

    @property
    def peak_tflops(self) -> tuple[float, str]:
        """The data sheet's where that is known, and what it is."""
        job = self.ranking.job
        if job.profile.peak_tflops and job.precision != "fp32":
            return job.profile.peak_tflops, "peak"
        return job.profile.flops(job.precision) / 1e12, "in a large product"

    @property
    def training_hours(self) -> float:
        return self.amount / self.speed.value / 3600

    @property
    def search_gpu_hours(self) -> float:
        in_trials_s = sum((t.result and t.result.wall_s) or 0 for t in self.ranking.trials)
        return max(self.spent.gpu_hours, in_trials_s * self.ranking.job.gpus / 3600)

    @property
    def payback_hours(self) -> float | None:
        """Of training with the winner, until it has saved what the search cost."""
        if self.speedup is None or self.speedup.value <= 1:
            return None
        return self.search_gpu_hours / self.ranking.job.gpus / (self.speedup.value - 1)


def forecast_of(ranking: Ranking, trials: list[Trial]) -> Forecast | None:
    """As it stood before any trial."""
    setting = setting_of_job(ranking.job)
    if setting is None or not trials:
        return None
    return Forecast.of([Case(setting, trial.layout) for trial in trials], fitted())
