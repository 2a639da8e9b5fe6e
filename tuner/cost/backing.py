"""How far a predicted step time may be off, and which published runs say so."""

from dataclasses import dataclass

from tuner.cost.calibration import Calibration
from tuner.cost.cases import Setting


@dataclass(frozen=True)
class Backing:
    """The published runs that resemble a setting. All counts are of its kind: dense or experts."""

    low: float  # factors on a predicted step time, between which 80% of such runs fell
    high: float
    runs: int  # of this trainer on this GPU
    runs_of_trainer: int
    runs_on_gpu: int

    @classmethod
    def of(cls, setting: Setting, calibration: Calibration) -> "Backing":
        """The range is wider for a trainer that has no constants of its own."""
        has_experts = bool(setting.model.layer.routers)
        alike = [each for each in calibration.published if each.has_experts == has_experts]
        of_trainer = [each for each in alike if each.trainer == setting.trainer]
        errors = calibration.errors if of_trainer else calibration.general_errors
        low, high = errors.experts if has_experts else errors.dense
        return cls(
            low,
            high,
            runs=sum(each.runs for each in of_trainer if each.profile == setting.profile.name),
            runs_of_trainer=sum(each.runs for each in of_trainer),
            runs_on_gpu=sum(each.runs for each in alike if each.profile == setting.profile.name),
        )
