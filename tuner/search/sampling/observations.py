"""What the two posteriors learn from: the trials' figures, and the kernel between layouts.

The posteriors are the models of step time and of memory, corrected by trials. A forecast is the
uncorrected prediction. An own knob is one that the cost models do not know, such as the user's.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tuner.cost.arrays import Array, Columns, Mask
from tuner.cost.forecast import Forecast
from tuner.knobs.layout import CORE, MP, PP, RECOMPUTE
from tuner.records import Outcome, Result

# Assumed distances between layouts, in the kernel's length scales.
_FIRST_SPLIT = {MP: 0.6, PP: 0.8}  # the distance from a size of 1 to 2, beyond that of doubling
_FULL_RECOMPUTE = 0.8  # its distance from none


@dataclass(frozen=True)
class Observations(Columns):
    """Finished trials as columns. Figures are NaN where a trial has none; errors are relative."""

    forecast: Forecast
    step_s: Array
    step_error: Array
    peak_mib: Array  # allocated
    reserved_mib: Array
    ran_out: Mask
    may_have_run_out: Mask  # it failed, and the cause is not known

    @classmethod
    def of(cls, forecast: Forecast, results: Sequence[Result]) -> "Observations":
        """Pairs each result with the forecast at the same index."""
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
        """True for each trial that has a step time."""
        return ~np.isnan(self.step_s)


def _figures(result: Result) -> tuple[float | None, ...]:
    """The step's seconds, their relative error, and the allocated and reserved MiB, or Nones."""
    found = result.measurement
    if found is None:
        return None, None, None, None
    return found.sustained_s, found.error, found.mem_alloc_mib, found.mem_reserved_mib


def _sure_outcome(result: Result) -> Outcome:
    """The result's outcome, or `UNKNOWN` where running out of device memory is only suspected."""
    is_doubted = result.is_suspected and result.outcome is Outcome.OOM_DEVICE
    return Outcome.UNKNOWN if is_doubted else result.outcome


def features(forecast: Forecast) -> Array:
    """The kernel's inputs, a row for each layout. A distance of 1 leaves two layouts 60% alike."""
    x, rows = forecast.knobs, list(forecast.own.distance)
    for knob in CORE:
        if knob is RECOMPUTE:
            rows += [knob.distance * x.selective, _FULL_RECOMPUTE * x.full]
        else:
            values = getattr(x, knob.name)
            rows.append(knob.distance * (values if knob.values else np.log2(values)))
    rows += [distance * (getattr(x, knob.name) > 1) for knob, distance in _FIRST_SPLIT.items()]
    return np.array(rows).T


def kernel(a: Array, b: Array) -> Array:
    """The squared-exponential kernel, from 0 to 1, for each row of `a` with each row of `b`."""
    exponent = a @ b.T
    exponent -= (a * a).sum(axis=1)[:, None] / 2
    exponent -= (b * b).sum(axis=1) / 2
    return np.exp(exponent, out=exponent)
