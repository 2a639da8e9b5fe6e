"""What rehearsals teach: which layouts fit, and which compute faster than modelled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tuner.cost.arrays import Array, Mask
from tuner.cost.forecast import Forecast
from tuner.knobs.layout import Layout
from tuner.search.sampling.observations import Observations
from tuner.search.sampling.step_time_posterior import StepTimePosterior
from tuner.store.rehearsals import Rehearsal

# Both are assumed, and relative.
_TIME_ERROR = 0.1  # of two steps, timed beside other rehearsals
_UNTRUSTED_ERROR = 0.15  # of a peak from a trainer whose rehearsals have not been checked
_ABSENT = ("mp", "cp", "ep", "pp", "lockstep", "zero", "dp", "gather", "tied")
_LEAST_TIMED = 3  # fewer times say nothing about how layouts differ


@dataclass(frozen=True)
class Rehearsed:
    """The rehearsals that have shown something, with the forecast of each at the same index."""

    rehearsals: tuple[Rehearsal, ...]
    forecast: Forecast

    @classmethod
    def of(
        cls, rehearsals: Sequence[Rehearsal], forecast_of: Callable[[Sequence[Layout]], Forecast]
    ) -> "Rehearsed | None":
        """Leaves out those that failed oddly. Returns None if none is left."""
        usable = tuple(each for each in rehearsals if each.outcome != "failed")
        return cls(usable, forecast_of([each.layout for each in usable])) if usable else None

    @property
    def is_trusted(self) -> Mask:
        """True for each that may rule its layout out."""
        return np.array([each.is_trusted for each in self.rehearsals])

    @property
    def memory(self) -> Observations:
        """Their peaks and failures, as the memory posterior takes them. None has a step time."""
        peak_mib, unknown = self._column("mem_alloc_mib"), np.full(len(self.forecast), np.nan)
        errors = np.where(self.is_trusted, 0, _UNTRUSTED_ERROR)
        ran_out = np.isnan(peak_mib)
        return Observations(
            replace(self.forecast, peak_error=errors),
            *(unknown, unknown, peak_mib),
            np.where(self.is_trusted, self._column("mem_reserved_mib"), np.nan),
            ran_out & self.is_trusted,
            ran_out & ~self.is_trusted,
        )

    @property
    def needed_mib(self) -> Array:
        """Each peak with the allocator's slack from the model; infinite if it ran out of memory."""
        peak_mib, reserved_mib = self._column("mem_alloc_mib"), self._column("mem_reserved_mib")
        needed_mib = peak_mib * self.forecast.needed_mib / self.forecast.tensors.total
        # It needed no more than it reserved. On CPU that figure is only the peak again.
        needed_mib = np.fmin(needed_mib, np.where(reserved_mib > peak_mib, reserved_mib, np.nan))
        return np.where(np.isnan(peak_mib), np.inf, needed_mib)

    @property
    def too_large(self) -> list[Layout]:
        """The layouts shown not to fit. The limit leaves room for NCCL, which a rehearsal lacks."""
        exceeds = self.is_trusted & (self.needed_mib > self.forecast.limit_mib)
        return [self.rehearsals[n].layout for n in np.flatnonzero(exceeds)]

    def time_hint(self) -> Callable[[Forecast], Array] | None:
        """What their times would add to any layout's log step time, if real trials bore them out.

        Only how they differ counts, as a lone process may be faster than a rank throughout.
        """
        compute_s = self._column("compute_s")
        timed = replace(self.memory, step_s=compute_s).take(~np.isnan(compute_s))
        if len(timed.step_s) < _LEAST_TIMED:
            return None
        alone = _without_peers(timed.forecast)
        level = np.exp(np.log(timed.step_s / alone.step_s).mean())
        errors = np.full(len(alone), _TIME_ERROR)
        posterior = StepTimePosterior.after(
            replace(timed, forecast=alone, step_s=timed.step_s / level, step_error=errors)
        )

        def hint(forecast: Forecast) -> Array:
            own = _without_peers(forecast)
            ratio = np.exp(posterior.log_step_s(own).mean) / own.step_s
            shift: Array = np.log1p((ratio - 1) * np.minimum(1, own.step_s / forecast.step_s))
            return shift

        return hint

    def _column(self, name: str) -> Array:
        return np.array([getattr(each, name) for each in self.rehearsals], dtype=np.float64)


def _without_peers(forecast: Forecast) -> Forecast:
    """The forecast of a rehearsal, which has no transfer and no bubble."""
    work = forecast.work
    seconds = work.seconds | {name: 0 * work.seconds[name] for name in _ABSENT}
    alone = replace(work, seconds=seconds, bubble_share=0 * work.bubble_share)
    return replace(forecast, work=alone)
