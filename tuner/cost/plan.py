"""Every valid layout ranked with no device, and what trials of them would cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tuner.cost.arrays import Array
from tuner.cost.calibration import Backing, fitted
from tuner.cost.cases import Setting
from tuner.cost.forecast import Forecast
from tuner.knobs.layout import Layout
from tuner.space.enumeration import enumerate_layouts, is_listed
from tuner.space.rules import Problem
from tuner.space.shortening import short_counts
from tuner.space.switching import Switches
from tuner.spec.profile import DeviceKind
from tuner.spec.schema import TrialLimits
from tuner.spec.units import hours_unit
from tuner.store.rehearsals import Rehearsal

USUAL_TRIALS = 5  # before the guided search stops by itself; see docs/benchmarks.md
_SWITCHED, _ROUNDS = 10, 2  # the layouts whose switches a plan changes, and how often
_NEARLY = 1.2  # times the limit on memory
# Assumed seconds to join the ranks and build the model.
START_S: dict[DeviceKind, float] = {"cuda": 60, "cpu": 1}


@dataclass(frozen=True)
class Cost:
    """The expected number of search trials, and the seconds of the search and of the final."""

    trials: int
    search_s: float
    final_s: float
    gpus: int
    unit: str

    @property
    def gpu_hours(self) -> float:
        """Of the search and the final together."""
        return (self.search_s + self.final_s) / 3600 * self.gpus

    @property
    def total(self) -> str:
        """The GPU-hours as text."""
        return f"{self.gpu_hours:{',.1f' if self.gpu_hours >= 1 else '.2g'}} {self.unit}"

    def __str__(self) -> str:
        search, final = (max(1, round(each / 60)) for each in (self.search_s, self.final_s))
        trials = f"{self.trials} trial{'s' * (self.trials != 1)}"
        return f"{trials} in {search:,} min and a final of {final:,} min: {self.total}"


@dataclass(frozen=True)
class Plan:
    """Layouts with their forecast. Those that fit come first, and each group is fastest first."""

    problem: Problem
    setting: Setting
    layouts: list[Layout]
    forecast: Forecast
    rehearsals: Mapping[Layout, Rehearsal] = field(default_factory=dict)

    @classmethod
    def of(cls, problem: Problem, setting: Setting, layouts: list[Layout] | None = None) -> "Plan":
        """Predicts and ranks the given layouts, or else every valid one."""
        layouts = layouts or enumerate_layouts(problem)
        forecast = Forecast.of_layouts(setting, layouts, fitted())
        return cls(problem, setting, layouts, forecast).with_forecast(forecast)

    @classmethod
    def with_switches(cls, problem: Problem, setting: Setting) -> "Plan":
        """Ranks every structure, and the best few also with the switches that suit them best."""
        plan, switches = cls.of(problem, setting), Switches(problem)
        if problem.spec.layouts or not switches.are_free:
            return plan
        # One that is too large as it stands may fit with less recomputed, or with more.
        forecast = plan.forecast
        is_near = forecast.needed_mib < _NEARLY * forecast.limit_mib
        rate = forecast.tokens / forecast.step_s * is_near
        places = {*range(_SWITCHED), *np.argsort(-rate, kind="stable")[:_SWITCHED].tolist()}
        best = [plan.layouts[n] for n in sorted(places) if n < len(rate)]
        for _ in range(_ROUNDS):  # each keeps its place in a tie, as the sort is stable
            best = [cls.of(problem, setting, [x, *switches.neighbours(x)])._first for x in best]
        known = set(plan.layouts)
        found = [x for x in dict.fromkeys(best) if x not in known and is_listed(x, problem)]
        if not found:
            return plan
        forecast = Forecast.joined([forecast, Forecast.of_layouts(setting, found, fitted())])
        return replace(plan, layouts=plan.layouts + found).with_forecast(forecast)

    def with_forecast(self, forecast: Forecast) -> "Plan":
        """Ranks the same layouts by another forecast, which has them in the present order."""
        order = np.lexsort((forecast.step_s / forecast.tokens, ~forecast.fits))
        layouts = [self.layouts[place] for place in order]
        return replace(self, layouts=layouts, forecast=forecast.take(order))

    @property
    def _first(self) -> Layout:
        """The fastest layout that fits, or else the one that comes nearest to fitting."""
        return self.layouts[0 if self.fitting else int(self.forecast.needed_mib.argmin())]

    @property
    def backing(self) -> Backing:
        """How far its step times may be off."""
        return fitted().backing(self.setting)

    @property
    def fitting(self) -> int:
        """The number of layouts that are predicted to fit."""
        return int(self.forecast.fits.sum())

    def cost(self, trials: int, cold_start_s: float = 0) -> Cost:
        """Estimates a study that tries the best-ranked layouts, if they run as predicted.

        It tries at most `trials` of them, and then measures the best few again in the final. At
        least one layout must be predicted to fit. `cold_start_s` is the trainer's, if measured.
        """
        spec, start_s = self.problem.spec, START_S[self.setting.profile.kind]
        tried = self.layouts[: min(trials, spec.budget.trials, self.fitting)]
        steps_s = self.forecast.step_s[: len(tried)]
        # Unless rounds are stated, the final is about one launch more than the winner's.
        finalists = min(spec.final.finalists if spec.final.rounds else 1, len(tried))
        finalists += spec.baseline is not None or not spec.final.rounds
        cold_s = max(start_s, cold_start_s)
        start_s = cold_s if spec.trainer else start_s  # the built-in trainer's trials start warm
        run_s = cold_s + spec.trial.least_steps(steps_s[0]) * steps_s[0]
        return Cost(
            trials=len(tried),
            search_s=float((start_s + whole_steps(tried, spec.trial) * steps_s).sum()),
            final_s=float((spec.final.rounds or 1) * finalists * run_s),
            gpus=self.problem.gpus,
            unit=hours_unit(self.setting.profile.kind),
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
