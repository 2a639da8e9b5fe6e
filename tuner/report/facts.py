"""The figures that a report leads with. The baseline is the user's present layout."""

from collections.abc import Sequence
from dataclasses import dataclass

from tuner.cost.calibration import fitted
from tuner.cost.cases import Case, setting_of_job
from tuner.cost.forecast import Forecast
from tuner.knobs.layout import Layout
from tuner.measure.speeds import Interval
from tuner.records import Measurement, Trial
from tuner.results.payback import Payback, study_gpu_hours
from tuner.results.ranking import Ranking
from tuner.spec.job import Job
from tuner.store.ledger import Ledger


@dataclass(frozen=True)
class Facts:
    """The headline figures of a study that has a best layout."""

    ranking: Ranking
    best: Trial
    measured: Measurement
    spent: Ledger
    amount: float  # of tokens, or samples, to train on

    @property
    def speed(self) -> Interval:
        """The best layout's tokens (or samples) per second."""
        return self.ranking.speeds.interval(self.best.layout.effective())

    @property
    def step_s(self) -> float:
        """The best layout's step time in seconds, at that speed."""
        return self.measured.tokens_per_step / self.speed.value

    @property
    def speedup(self) -> Interval | None:
        """The winner's speed over the baseline's, if both ran whole."""
        return self.ranking.verdict.speedup if self.ranking.verdict else None

    @property
    def baseline(self) -> Measurement | None:
        """The baseline's figures, if it ran."""
        return next((each.measurement for each in self.ranking.ranked if each.is_baseline), None)

    @property
    def tflops(self) -> float | None:
        """Model TFLOP/s per device, without recomputation; None if a step's work is not known."""
        job = self.ranking.job
        model = job.spec.model
        if model is None or job.spec.has_uneven_lengths:
            return None
        return model.architecture.flops * self.best.layout.gbs / self.step_s / job.gpus / 1e12

    @property
    def peak_tflops(self) -> tuple[float, str]:
        """The device's TFLOP/s and a label: the data sheet's peak, or else a large matmul's."""
        job = self.ranking.job
        if job.profile.peak_tflops and job.precision != "fp32":
            return job.profile.peak_tflops, "peak"
        return job.profile.flops(job.precision) / 1e12, "in a large matmul"

    @property
    def training_hours(self) -> float:
        """The hours that the best layout needs to train on `amount`."""
        return self.amount / self.speed.value / 3600

    @property
    def search_gpu_hours(self) -> float:
        """The study's GPU-hours."""
        return study_gpu_hours(self.ranking, self.spent)

    @property
    def payback(self) -> Payback | None:
        """When the winner has saved the study's cost; None if never."""
        return Payback.of(self.ranking, self.spent)


def forecast_of(job: Job, layouts: Sequence[Layout]) -> Forecast | None:
    """Returns the cost models' prediction for the layouts, uncorrected by any trial.

    None if there are none, or the spec has no model.
    """
    setting = setting_of_job(job)
    if setting is None or not layouts:
        return None
    return Forecast.of([Case(setting, layout) for layout in layouts], fitted())
