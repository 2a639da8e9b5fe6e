"""Every valid layout, ranked with no device."""

from dataclasses import dataclass

import numpy as np

from tuner.knobs.layout import Layout
from tuner.predict.calibration import fitted
from tuner.predict.cases import Case, Setting
from tuner.predict.cost import START_S, whole_steps
from tuner.predict.forecast import Forecast
from tuner.space.enumeration import enumerate_layouts
from tuner.space.rules import Problem

USUAL_TRIALS = 5  # before the guided search stops by itself; see docs/benchmarks.md


@dataclass(frozen=True)
class Cost:
    trials: int
    search_s: float
    final_s: float


@dataclass(frozen=True)
class Plan:
    """Those that fit come first, and the fastest first among each kind."""

    problem: Problem
    setting: Setting
    layouts: list[Layout]
    forecast: Forecast

    @classmethod
    def of(cls, problem: Problem, setting: Setting, layouts: list[Layout] | None = None) -> "Plan":
        layouts = layouts or enumerate_layouts(problem)
        forecast = Forecast.of([Case(setting, layout) for layout in layouts], fitted())
        order = np.lexsort((forecast.step_s / forecast.tokens, ~forecast.fits))
        return cls(problem, setting, [layouts[place] for place in order], forecast.take(order))

    @property
    def fitting(self) -> int:
        return int(self.forecast.fits.sum())

    def cost(self, trials: int) -> Cost:
        """If the search tries the best-ranked layouts, and they run as predicted."""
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
