"""Every valid layout ranked with no device, and what trials of them would cost."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tuner.cost.arrays import Array
from tuner.cost.calibration import fitted
from tuner.cost.cases import Case, Setting
from tuner.cost.forecast import Forecast
from tuner.knobs.layout import Layout
from tuner.space.enumeration import enumerate_layouts
from tuner.space.rules import Problem
from tuner.space.shortening import short_counts
from tuner.spec.profile import DeviceKind
from tuner.spec.schema import TrialLimits

USUAL_TRIALS = 5  # before the guided search stops by itself; see docs/benchmarks.md
# Assumed seconds to join the ranks and build the model.
START_S: dict[DeviceKind, float] = {"cuda": 60, "cpu": 1}


@dataclass(frozen=True)
class Cost:
    """The expected number of search trials, and the seconds of the search and of the final."""

    trials: int
    search_s: float
    final_s: float


@dataclass(frozen=True)
class Plan:
    """Layouts with their forecast. Those that fit come first, and each group is fastest first."""

    problem: Problem
    setting: Setting
    layouts: list[Layout]
    forecast: Forecast

    @classmethod
    def of(cls, problem: Problem, setting: Setting, layouts: list[Layout] | None = None) -> "Plan":
        """Predicts and ranks the given layouts, or else every valid one."""
        layouts = layouts or enumerate_layouts(problem)
        forecast = Forecast.of([Case(setting, layout) for layout in layouts], fitted())
        order = np.lexsort((forecast.step_s / forecast.tokens, ~forecast.fits))
        return cls(problem, setting, [layouts[place] for place in order], forecast.take(order))

    @property
    def fitting(self) -> int:
        """The number of layouts that are predicted to fit."""
        return int(self.forecast.fits.sum())

    def cost(self, trials: int) -> Cost:
        """Estimates a study that tries the best-ranked layouts, if they run as predicted.

        It tries at most `trials` of them, and then measures the best few again in the final. At
        least one layout must be predicted to fit.
        """
        spec, start_s = self.problem.spec, START_S[self.setting.profile.kind]
        tried = self.layouts[: min(trials, spec.budget.trials, self.fitting)]
        steps_s = self.forecast.step_s[: len(tried)]
        finalists = min(spec.final.finalists, len(tried)) + (spec.baseline is not None)
        run_s = start_s + spec.trial.steps_in_final(steps_s[0]) * steps_s[0]
        return Cost(
            trials=len(tried),
            search_s=float((start_s + whole_steps(tried, spec.trial) * steps_s).sum()),
            final_s=float(spec.final.rounds * finalists * run_s),
        )


def whole_steps(layouts: Sequence[Layout], limits: TrialLimits) -> Array:
    """The length of each layout's search trial, in steps of the full batch.

    It may be fractional: with `limits.shorten`, a trial times pairs of steps that run only some of
    their micro-batches.
    """

    def length(layout: Layout) -> float:
        counts = short_counts(layout) if limits.shorten else None
        if counts is None:
            return limits.warmup_steps + limits.steps
        bubble = (layout.pp - 1) / layout.interleave
        pair = (sum(counts) + 2 * bubble) / (layout.micro_batches + bubble)
        return pair * (limits.warmup_steps / 2 + limits.steps)

    return np.array([length(layout) for layout in layouts], dtype=np.float64)
