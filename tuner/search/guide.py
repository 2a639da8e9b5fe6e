"""What the guided sampler is told about a search, beyond its layouts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tuner.knobs.knob import Knob
from tuner.knobs.layout import Layout
from tuner.predict.calibration import Calibration, fitted
from tuner.predict.cases import Case
from tuner.predict.forecast import Forecast
from tuner.records import Measurement, Result
from tuner.spec.schema import TrialLimits


@dataclass(frozen=True)
class Guide:
    case_of: Callable[[Layout], Case]
    limits: TrialLimits
    min_gain: float
    own_knobs: tuple[Knob, ...] = ()  # the cost models do not know these
    headroom: float = 0
    has_headroom: Callable[[Measurement], bool] = lambda _: True
    borrowed: tuple[tuple[Case, Result], ...] = ()  # other studies' trials
    calibration: Calibration = field(default_factory=fitted)

    def forecast(self, cases: Sequence[Case]) -> Forecast:
        """The cost models' predictions for these cases."""
        return Forecast.of(cases, self.calibration, self.own_knobs)
