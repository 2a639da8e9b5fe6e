"""The default sampler: the layout with the highest expected gain for each second of its trial.

A gain is a rise in speed over the best so far. The layouts "on offer" are those last given to
`offer`. A posterior is a cost model's prediction, corrected by the trials. Headroom is the share of
memory that a layout must leave free to win. `places` are indices into the space of layouts.
"""

import random
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from operator import attrgetter

import numpy as np
from optuna import Study
from optuna.trial import FrozenTrial
from scipy.special import ndtr

from tuner.cost.arrays import Array, Indices
from tuner.cost.calibration import Calibration, fitted
from tuner.cost.cases import Case
from tuner.cost.forecast import Forecast
from tuner.cost.plan import START_S, whole_steps
from tuner.knobs.knob import Knob
from tuner.knobs.layout import CORE, RECOMPUTE, RECOMPUTE_LAYERS, Layout
from tuner.records import Measurement, Result, Trial
from tuner.search.base import LayoutSampler
from tuner.search.memory_posterior import MemoryPosterior
from tuner.search.observations import Observations
from tuner.search.step_time_posterior import Normal, StepTimePosterior
from tuner.spec.schema import TrialLimits

_LEAST_TRIALS = 3  # before the models are trusted to stop
_WARM_START_ERROR = 0.05  # another study's times are from another day, size or model
_HOPELESS = 0.01  # a chance to run below this is not worth a trial
_CAUTION = 3  # the exponent on the chance to run, until some layout has run
_SHARE_OF_NOISE = 0.2  # a smaller gain would not be seen, so its layout would not win
_TRUST_IN_VARIANTS = 0.999  # the chance that less recomputation is indeed faster
# The knobs that buy memory with time.
_SAVERS = (RECOMPUTE, *(knob for knob in CORE if knob.is_switch and knob.memory == "falls"))
_OTHER_KNOBS = attrgetter("own", *(k.name for k in CORE if k not in (*_SAVERS, RECOMPUTE_LAYERS)))


@dataclass(frozen=True)
class SamplerInputs:
    """What the guided sampler needs to know about the job, beside its layouts."""

    case_of: Callable[[Layout], Case]
    limits: TrialLimits
    min_gain: float
    own_knobs: tuple[Knob, ...] = ()  # the cost models do not know these
    headroom: float = 0
    has_headroom: Callable[[Measurement], bool] = lambda _: True
    warm_start: tuple[tuple[Case, Result], ...] = ()  # other studies' trials
    calibration: Calibration = field(default_factory=fitted)

    def forecast(self, cases: Sequence[Case]) -> Forecast:
        """The cost models' predictions for these cases."""
        return Forecast.of(cases, self.calibration, self.own_knobs)


@dataclass(frozen=True)
class _Scores:
    """What a trial of each layout on offer is expected to gain and to cost, in their order."""

    gain: Array  # expected, as a share of the best so far
    chance: Array  # to run, with headroom
    trial_s: Array
    timed: int  # trials with a step time; 0 while no trial can win
    tried: int

    @property
    def best_index(self) -> int:
        """The index of the layout with the highest expected gain for each second."""
        return int(np.argmax(self.gain / self.trial_s))


class Guided(LayoutSampler):
    """Bayesian optimisation over layouts, with the cost models as its prior."""

    at_once = 4  # a whole search takes about five, so more would be wasted

    def __init__(self, space: Sequence[Layout], seed: int, inputs: SamplerInputs) -> None:
        super().__init__(space, seed)
        self._inputs = inputs
        self._places = {layout: place for place, layout in enumerate(space)}
        cases = [inputs.case_of(layout) for layout in space]
        self._forecast = inputs.forecast(cases)
        self._variants = RecomputeVariants(space)
        self._whole_steps = whole_steps(space, inputs.limits)
        self._start_s = START_S[cases[0].setting.profile.kind]
        self._warm_start = []
        if inputs.warm_start:
            others, results = zip(*inputs.warm_start, strict=True)
            observations = Observations.of(inputs.forecast(others), results)
            errors = np.hypot(observations.step_error, _WARM_START_ERROR)
            self._warm_start.append(replace(observations, step_error=errors))
        self._trials: Sequence[Trial] = ()
        self._scores: _Scores | None = None

    def offer(self, candidates: Sequence[Layout], trials: Sequence[Trial]) -> None:
        """Sets the candidates and trials, and drops the cached scores if either has changed."""
        if candidates is not self._offered or trials != self._trials:
            self._trials, self._scores = trials, None
        super().offer(candidates, trials)

    def choose(
        self, candidates: Sequence[Layout], study: Study, trial: FrozenTrial, rng: random.Random
    ) -> Layout:
        """Returns the candidate with the highest expected gain for each second of its trial.

        `candidates` must be the list last given to `offer`, as the scores are indexed by it.
        """
        return candidates[self._cached_scores().best_index]

    def expected_steps_s(self) -> float:
        """The predicted seconds of the best candidate's trial, without its start-up."""
        scores = self._cached_scores()
        return float(scores.trial_s[scores.best_index]) - self._start_s

    def reason_to_stop(self) -> str | None:
        """Says why to stop, if no candidate is likely to fit or expected to gain `min_gain`.

        Noisy step times raise that bar. It never stops in the first trials, or if `min_gain` is 0.
        """
        scores, min_gain = self._cached_scores(), self._inputs.min_gain
        if not min_gain:
            return None
        if scores.tried >= _LEAST_TRIALS and scores.chance.max() < _HOPELESS:
            return f"no untried layout has a {_HOPELESS:.0%} chance to fit"
        least = max(min_gain, _SHARE_OF_NOISE * self._usual_error())
        if scores.timed >= _LEAST_TRIALS and scores.gain.max() < least:
            bar = "budget.min_gain" if least == min_gain else "the least that this noise can show"
            return (
                f"more trials are unlikely to pay: the most promising is expected to gain "
                f"{scores.gain.max():.2%}, and {bar} is {least:.2%}"
            )
        return None

    def _usual_error(self) -> float:
        """The median relative standard error of the trials' step times."""
        measured = (trial.measurement for trial in self._trials if trial.measurement)
        return float(np.median([each.error for each in measured if len(each.steps_s) > 1] or [0]))

    def _cached_scores(self) -> _Scores:
        """The candidates' scores for the next trial, computed once until `offer` changes them."""
        if self._scores is None:
            self._scores = self._score(np.array([self._places[x] for x in self._offered]))
        return self._scores

    def _score(self, places: Indices) -> _Scores:
        """Fits the time and memory posteriors to the trials, and scores the layouts at `places`."""
        searched = [trial for trial in self._trials if trial.phase == "search"]
        ran = {trial.layout for trial in searched if trial.measurement}
        # A failure of a layout that has also run was chance, and teaches nothing.
        usable = (t for t in searched if t.measurement or t.layout not in ran)
        ended = [
            (t.layout, t.result) for t in usable if t.result and t.result.outcome.policy.teaches
        ]
        awaited = self._forecast_of([trial.layout for trial in searched if trial.result is None])
        own = Observations.of(
            self._forecast_of([x for x, _ in ended]), [result for _, result in ended]
        )
        observations = Observations.joined([own, *self._warm_start])
        step_time = StepTimePosterior.after(observations)
        memory = MemoryPosterior.after(observations)

        timed = int(own.ran.sum())
        can_win = np.array([self._can_win(*each) for each in ended], dtype=bool)
        speeds = own.forecast.tokens[own.ran] / np.exp(step_time.log_step_s_of_seen()[:timed])
        best = speeds[can_win[own.ran]].max(initial=0)
        if len(awaited):  # assume they end as predicted, or the next pick would be much like them
            expected = awaited.tokens / np.exp(step_time.log_step_s(awaited).mean)
            expected = expected * memory.chance_to_fit(awaited, self._inputs.headroom)
            best = max(best, expected.max())

        chance = np.zeros(len(self._forecast))
        chance[[self._places[x] for x, _ in compress(ended, can_win)]] = 1
        offered = self._forecast.take(places)
        chance[places] = memory.chance_to_fit(offered, self._inputs.headroom)
        variant_weight = 1 - _TRUST_IN_VARIANTS * self._variants.chance_of_faster(chance)[places]
        chance = chance[places] * (1 - memory.chance_to_crash(offered))

        step = step_time.log_step_s(offered, awaited)
        log_speed = Normal(np.log(offered.tokens) - step.mean, step.spread)
        if best:
            gain = chance * variant_weight * _expected_gain(log_speed, best)
        else:  # any layout that runs is a gain, and teaches more than one that fails
            gain = chance**_CAUTION * np.exp(log_speed.mean - log_speed.mean.max())
        trial_s = self._start_s + self._whole_steps[places] * np.exp(step.mean)
        return _Scores(gain, chance, trial_s, timed if best else 0, len(ended))

    def _can_win(self, layout: Layout, result: Result) -> bool:
        """True if the layout is in the space, and ran with enough headroom."""
        measured = result.measurement
        return layout in self._places and bool(measured and self._inputs.has_headroom(measured))

    def _forecast_of(self, layouts: Sequence[Layout]) -> Forecast:
        """The cost models' predictions for these layouts, which may lie outside the space."""
        if all(layout in self._places for layout in layouts):
            return self._forecast.take(np.array([self._places[x] for x in layouts], dtype=np.intp))
        return self._inputs.forecast([self._inputs.case_of(x) for x in layouts])


def _expected_gain(log_speed: Normal, best: float) -> Array:
    """Expected improvement (Jones et al. 1998) in log speed, over `best` tokens a second."""
    z = (log_speed.mean - np.log(best)) / log_speed.spread
    gain: Array = log_speed.spread * (z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi))
    return gain


class RecomputeVariants:
    """Groups of layouts that differ only in how much they recompute.

    Recomputing buys memory with time. It can win only where a variant with less of it cannot run.
    """

    def __init__(self, space: Sequence[Layout]) -> None:
        groups: dict[Hashable, int] = {}
        self._group = np.array([groups.setdefault(_OTHER_KNOBS(x), len(groups)) for x in space])
        self._level = np.array([int(sum(k.rank(x[k]) for k in _SAVERS)) for x in space])
        self._shape = len(groups), self._level.max() + 2

    def chance_of_faster(self, chance_to_run: Array) -> Array:
        """For each layout, the highest chance to run among its variants that recompute less.

        `chance_to_run` and the result have one value for each layout of the space, in its order.
        """
        above = np.zeros(self._shape)
        np.maximum.at(above, (self._group, self._level + 1), chance_to_run)
        chance: Array = np.maximum.accumulate(above, axis=1)[self._group, self._level]
        return chance
