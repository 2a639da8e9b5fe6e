"""What the guided sampler is told about a search, beyond its layouts."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tuner.predict.calibration import Calibration, fitted
from tuner.predict.cases import Case
from tuner.records import Measurement, Result
from tuner.space.layout import Layout
from tuner.spec.schema import TrialLimits


@dataclass(frozen=True)
class Guide:
    case_of: Callable[[Layout], Case]
    limits: TrialLimits
    min_gain: float
    headroom: float = 0
    has_headroom: Callable[[Measurement], bool] = lambda _: True
    borrowed: tuple[tuple[Case, Result], ...] = ()  # other studies' trials
    calibration: Calibration = field(default_factory=fitted)
