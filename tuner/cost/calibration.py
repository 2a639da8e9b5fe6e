"""The fitted constants, and how far a cluster or a trainer may be from them.

`scripts/bench calibrate` writes calibration.json.
"""

from functools import cache
from pathlib import Path

from tuner.cost.timing import Scales
from tuner.spec.fields import Frozen

FILE = Path(__file__).with_name("calibration.json")

# Assumed standard deviations of each scale's logarithm. Rates of the device are known best; the
# network and the host depend on the site and on the trainer's code.
SPREADS = Scales(
    matmul=0.07,
    fp8=0.15,
    casts=0.5,
    operands=0.25,
    tails=0.3,
    flash=0.2,
    scores=0.2,
    elementwise=0.25,
    eager=0.5,
    routing=0.5,
    accumulate=0.3,
    loss=0.3,
    launch=0.25,
    routing_launch=0.5,
    collective_launch=0.3,
    link=0.3,
    network=0.6,
    latency=0.5,
    dispatch=0.5,
    transfer=0.4,
    hop=0.45,
    lockstep=0.8,
    reduce=0.3,
    optimizer=0.4,
)


class Constants(Frozen):
    """The fitted constants of the time and memory models, for one trainer or in general."""

    scales: dict[str, float]  # by the fields of `Scales`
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


@cache
def fitted() -> Calibration:
    """Loads the calibration that ships with tune."""
    return Calibration.model_validate_json(FILE.read_bytes())
