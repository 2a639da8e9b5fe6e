"""The steps of a shortened trial, and the whole steps that they stand for.

A short step runs only some of a step's micro-batches. Steps of two counts give a line, which is
followed to the whole count. Steps of one count are scaled as the cost models say.
"""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import cycle
from typing import Self

from tuner.cost.calibration import fitted
from tuner.cost.cases import Case, setting_of_job
from tuner.cost.forecast import Forecast
from tuner.dispatch.trial.steady_state import SteadyState, steady_state
from tuner.knobs.layout import Layout
from tuner.space.shortening import extrapolated_s
from tuner.spec.job import Job

_NOTABLE_STALLS = 0.03  # as a share of the median step


@dataclass(frozen=True)
class Slope:
    """What the cost models make of a short step of one count."""

    factor: float  # a whole step's time over the short one's
    error: float  # the factor's standard error, as a share of it

    @classmethod
    def of(cls, job: Job, layout: Layout, count: int) -> Self:
        """The slope from `count` micro-batches to the layout's. The job must have a model.

        The part of a step that does not grow with the count is taken to be wholly in doubt.
        """
        setting = setting_of_job(job)
        assert setting is not None, "only a known model is shortened to one count"
        cases = [Case(setting, layout), Case(setting, layout.with_micro_batches(count))]
        whole_s, short_s = map(float, Forecast.of(cases, fitted()).step_s)
        factor, in_proportion = whole_s / short_s, layout.micro_batches / count
        bubble = (layout.pp - 1) / layout.interleave  # which is sure
        with_bubble = min(in_proportion, (layout.micro_batches + bubble) / (count + bubble))
        return cls(factor, abs(with_bubble / factor - 1))


@dataclass
class ShortSteps:
    """Short steps' times after the fixed warm-up, by their count of micro-batches."""

    micro_batches: int  # of a whole step
    may_warm_up: bool  # beyond the fixed warm-up, as a user's trainer may
    in_blocks: bool = False  # all steps of the lower count come first; else the two alternate
    slope: Slope | None = None  # where there is only one count
    _times: defaultdict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    _states: dict[int, SteadyState] = field(default_factory=dict)  # empty unless it may warm up

    def add(self, count: int, step_s: float) -> None:
        """Records one step."""
        self._times[count].append(step_s)
        if self.may_warm_up:
            self._states[count] = steady_state(self._times[count])

    @property
    def whole_s(self) -> list[float]:
        """A whole step's seconds from each steady step, or each pair of them."""
        if self.slope:
            return [self.slope.factor * s for count in self._times for s in self._steady(count)]
        if len(self._times) < 2:
            return []
        few, *_, many = sorted(self._times)
        shorter, longer = self._steady(few), self._steady(many)
        pairs = zip(cycle(reversed(shorter)) if self.in_blocks else shorter, longer, strict=False)
        return [extrapolated_s((few, a), (many, b), self.micro_batches) for a, b in pairs]

    @property
    def first_block(self) -> int:
        """The number of steps at the lowest count."""
        return len(self._times[min(self._times)])

    @property
    def stalled_s(self) -> float:
        """The seconds that recurring stalls add to a step; 0 unless they are notable."""
        lost = [
            (state.mean_s - (usual_s := statistics.median(self._steady(count))), usual_s)
            for count, state in self._states.items()
        ]
        if any(lost_s > _NOTABLE_STALLS * usual_s for lost_s, usual_s in lost):
            return max(0, statistics.fmean(lost_s for lost_s, _ in lost))
        return 0

    @property
    def is_falling(self) -> bool:
        """True if the steps of some count were still getting faster."""
        return any(state.is_falling for state in self._states.values())

    @property
    def is_in_doubt(self) -> bool:
        """True if the warm-up may not be over, a stall may recur, or more work took no longer."""
        medians = [statistics.median(self._steady(count)) for count in sorted(self._states)]
        is_backward = len(medians) > 1 and medians[0] >= medians[-1]
        return is_backward or any(s.is_falling or s.is_open for s in self._states.values())

    def has_warmed_up_late(self, ratio: float) -> bool:
        """True if a step before the steady state took `ratio` times a steady one.

        The first step of a later block is slow for its new buffers, and does not count.
        """
        counts = sorted(self._states)[: 1 if self.in_blocks else None]
        found = ((self._times[count], self._states[count]) for count in counts)
        return any(max(times[: s.start], default=0) > ratio * s.mean_s for times, s in found)

    def warmup_of(self, count: int) -> int:
        """The number of this count's steps that came before its steady state."""
        return self._states[count].start if count in self._states else 0

    def _steady(self, count: int) -> list[float]:
        return self._times[count][self.warmup_of(count) :]
