"""What trials have shown, as columns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tuner.predict.arrays import Array, Columns, Mask
from tuner.predict.forecast import Forecast
from tuner.records import Outcome, Result

# These say nothing about the layout.
SILENT = (Outcome.INTERRUPTED, Outcome.USER_ERROR, Outcome.INFRA)
_EXACT_PEAK_ERROR = 0.01
_TABLE_PEAK_ERROR = 0.25  # it may be one rank's, or reserved, or read too early


@dataclass(frozen=True)
class Evidence(Columns):
    """Figures are NaN where a trial has none. Errors are relative."""

    forecast: Forecast
    step_s: Array
    step_error: Array
    peak_mib: Array
    peak_error: Array
    ran_out: Mask
    may_have_run_out: Mask  # it failed, and the cause is not known

    @classmethod
    def of(cls, forecast: Forecast, results: Sequence[Result]) -> "Evidence":
        figures = np.array([_figures(result) for result in results], dtype=np.float64)
        step_s, step_error, peak_mib, peak_error = figures.reshape(-1, 4).T
        outcomes = np.array([result.outcome for result in results], dtype=str)
        return cls(
            forecast,
            *(step_s, step_error, peak_mib, peak_error),
            outcomes == Outcome.OOM_DEVICE,
            outcomes == Outcome.UNKNOWN,
        )

    @property
    def ran(self) -> Mask:
        return ~np.isnan(self.step_s)


def _figures(result: Result) -> tuple[float | None, ...]:
    if (measured := result.measurement) is None:
        return None, None, None, None
    peak_error = _TABLE_PEAK_ERROR if measured.source == "imported" else _EXACT_PEAK_ERROR
    return measured.step_s, measured.error, measured.mem_alloc_mib, peak_error
