"""What trials have shown, as columns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tuner.predict.arrays import Array, Columns, Mask
from tuner.predict.forecast import Forecast
from tuner.records import Outcome, Result


@dataclass(frozen=True)
class Evidence(Columns):
    """Figures are NaN where a trial has none. Errors are relative."""

    forecast: Forecast
    step_s: Array
    step_error: Array
    peak_mib: Array  # allocated
    reserved_mib: Array
    ran_out: Mask
    may_have_run_out: Mask  # it failed, and the cause is not known

    @classmethod
    def of(cls, forecast: Forecast, results: Sequence[Result]) -> "Evidence":
        figures = np.array([_figures(result) for result in results], dtype=np.float64)
        step_s, step_error, peak_mib, reserved_mib = figures.reshape(-1, 4).T
        outcomes = np.array(list(map(_sure_outcome, results)), dtype=str)
        return cls(
            forecast,
            *(step_s, step_error, peak_mib, reserved_mib),
            outcomes == Outcome.OOM_DEVICE,
            outcomes == Outcome.UNKNOWN,
        )

    @property
    def ran(self) -> Mask:
        return ~np.isnan(self.step_s)


def _figures(result: Result) -> tuple[float | None, ...]:
    found = result.measurement
    if found is None:
        return None, None, None, None
    return found.sustained_s, found.error, found.mem_alloc_mib, found.mem_reserved_mib


def _sure_outcome(result: Result) -> Outcome:
    is_doubted = result.is_suspected and result.outcome is Outcome.OOM_DEVICE
    return Outcome.UNKNOWN if is_doubted else result.outcome
