"""The whole step that a trial's short steps stand for.

A short step runs only some of its micro-batches. Steps of two counts give a line, which is
followed to the whole count. Steps of one count are scaled as the cost models say.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Self

from tuner.cost.calibration import fitted
from tuner.cost.cases import Case, guessed_setting
from tuner.cost.forecast import Forecast
from tuner.knobs.layout import Layout
from tuner.measure.level import Level
from tuner.space.shortening import extrapolated_s
from tuner.spec.job import Job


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
        setting = guessed_setting(job)
        cases = [Case(setting, layout), Case(setting, layout.with_micro_batches(count))]
        whole_s, short_s = map(float, Forecast.of(cases, fitted()).step_s)
        factor, in_proportion = whole_s / short_s, layout.micro_batches / count
        bubble = (layout.pp - 1) / layout.interleave  # which is sure
        with_bubble = min(in_proportion, (layout.micro_batches + bubble) / (count + bubble))
        return cls(factor, abs(with_bubble / factor - 1))


def whole_steps(
    times_s: Mapping[int, Sequence[float]], levels: Mapping[int, Level], whole: int, slope: Slope
) -> tuple[list[float], float, float]:
    """A whole step's seconds from each steady step or pair of them, their mean, and its error.

    `times_s` and `levels` are by the count of micro-batches. `slope` serves a lone count.
    """
    few, many = min(levels), max(levels)
    shorter, longer = (times_s[count][levels[count].start :] for count in (few, many))
    low, high = levels[few], levels[many]
    if few == many:
        scaled_s = [slope.factor * each for each in longer]
        return scaled_s, slope.factor * high.mean_s, math.hypot(high.error, slope.error)
    pairs = zip(cycle(shorter), longer, strict=False)
    steps_s = [extrapolated_s((few, a), (many, b), whole) for a, b in pairs]
    mean_s = extrapolated_s((few, low.mean_s), (many, high.mean_s), whole)
    reach = (whole - few) / (many - few)
    error_s = math.hypot(reach * high.error * high.mean_s, (reach - 1) * low.error * low.mean_s)
    return steps_s, mean_s, error_s / mean_s
