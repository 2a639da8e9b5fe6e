"""The fitted constants, and how far a cluster or a trainer may be from them.

`scripts/bench calibrate` writes calibration.json.
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tuner.cost.cases import Setting
from tuner.spec.fields import Frozen

FILE = Path(__file__).with_name("calibration.json")


class Constants(Frozen):
    """The fitted constants of the time and memory models, for one trainer or in general."""

    scales: dict[str, float]  # by the keys of `timing.SPREADS`
    # What a run needs beyond the counted tensors, as a share of them. It is mostly memory
    # fragmentation, which comes from what is freed and allocated again.
    state_slack: float
    activation_slack: float


class Published(Frozen):
    """How many of the fit's timed runs were of one trainer, on one GPU, with or without experts."""

    trainer: str
    profile: str
    has_experts: bool
    runs: int


class Errors(Frozen):
    """The 10th and 90th percentile of measured over predicted step time, in the published runs."""

    dense: tuple[float, float] = (1, 1)
    experts: tuple[float, float] = (1, 1)


@dataclass(frozen=True)
class Backing:
    """The published runs that resemble a setting. All counts are of its kind: dense or experts."""

    low: float  # factors on a predicted step time, between which 80% of such runs fell
    high: float
    runs: int  # of this trainer on this GPU
    runs_of_trainer: int
    runs_on_gpu: int


class Calibration(Frozen):
    """The fitted constants of all trainers, as calibration.json holds them."""

    general: Constants  # for a trainer that was not in the fit
    trainers: dict[str, Constants]
    published: tuple[Published, ...] = ()
    errors: Errors = Errors()  # of tables that were left out of the fit
    general_errors: Errors = Errors()  # the same, with the general constants

    def of(self, trainer: str) -> Constants:
        """Returns the trainer's own constants, or the general ones if it has none."""
        return self.trainers.get(trainer, self.general)

    def backing(self, setting: Setting) -> Backing:
        """How far a step time may be off: further for a trainer without constants of its own."""
        has_experts = bool(setting.model.layer.routers)
        alike = [each for each in self.published if each.has_experts == has_experts]
        of_trainer = [each for each in alike if each.trainer == setting.trainer]
        errors = self.errors if of_trainer else self.general_errors
        return Backing(
            *(errors.experts if has_experts else errors.dense),
            runs=sum(each.runs for each in of_trainer if each.profile == setting.profile.name),
            runs_of_trainer=sum(each.runs for each in of_trainer),
            runs_on_gpu=sum(each.runs for each in alike if each.profile == setting.profile.name),
        )


@cache
def fitted() -> Calibration:
    """Loads the calibration that ships with tune."""
    return Calibration.model_validate_json(FILE.read_bytes())
