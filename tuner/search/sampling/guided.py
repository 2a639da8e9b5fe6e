"""The default sampler: the layout with the highest expected gain for each second of its trial.

A gain is a rise in speed over the best so far. The layouts "on offer" are those last given to
`offer`. A posterior is a cost model's prediction, corrected by the trials. Headroom is the share of
memory that a layout must leave free to win. `places` are indices into the space of layouts.
"""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from math import prod

import numpy as np
from optuna import Study
from optuna.trial import FrozenTrial
from scipy.special import ndtr

from tuner.cost.arrays import Array, Indices
from tuner.cost.calibration import Calibration, fitted
from tuner.cost.cases import Case
from tuner.cost.forecast import Forecast
from tuner.cost.plan import START_S, whole_steps
from tuner.cost.timing import Scales, timing
from tuner.knobs.knob import Knob, Value
from tuner.knobs.layout import Layout
from tuner.records import Measurement, Result, Trial
from tuner.search.culprits import BROKEN, OwnValue, chances_broken
from tuner.search.recompute_variants import RecomputeVariants
from tuner.search.sampling.base import LayoutSampler, Prospect
from tuner.search.sampling.memory_posterior import MemoryPosterior
from tuner.search.sampling.observations import Observations
from tuner.search.sampling.rehearsed import Rehearsed
from tuner.search.sampling.step_time_posterior import Hint, Normal, StepTimePosterior
from tuner.spec.schema import TrialLimits
from tuner.store.rehearsals import Rehearsal

_LEAST_TRIALS = 3  # before the models are trusted to stop
_WARM_START_ERROR = 0.05  # another study's times are from another day, size or model
_HOPELESS = 0.01  # a chance to run below this is not worth a trial
_CAUTION = 3  # the exponent on the chance to run, until some layout has run
_LONG_SEARCH = 8  # timed trials; where the cost models fit, a search has ended by then
_TRUST_IN_VARIANTS = 0.999  # the chance that less recomputation is indeed faster
_MOST_SCORED = 6000  # layouts that get the whole posterior, which is 30 times dearer
_CHANCE_WEIGHT = 0.1  # in choosing those, a tenth of the chance counts as a fifth less speed
_WORTH_REHEARSING = 0.05  # the least chance to fit
_EXPLAINED = 0.5  # a crash is a switch's doing if the chance that all of them work is below this


@dataclass(frozen=True)
class SamplerInputs:
    """What the guided sampler needs to know about the job, beside its layouts."""

    case_of: Callable[[Layout], Case]
    limits: TrialLimits
    own_knobs: tuple[Knob, ...] = ()  # the cost models do not know these
    is_length_stated: bool = False  # by the user, who may want the search to stop at once
    headroom: float = 0
    has_headroom: Callable[[Measurement], bool] = lambda _: True
    is_allowed: Callable[[Layout], bool] = lambda _: False  # for one that the space does not list
    trusted: Mapping[str, Value] = field(default_factory=dict)  # the user's own knobs' values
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
    fit: Array  # the chance to fit, with headroom
    promise: Array  # the gain for each second, if it were sure to run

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
        self._forecast = inputs.forecast([inputs.case_of(layout) for layout in space])
        self._variants = RecomputeVariants(space)
        self._whole_steps = whole_steps(space, inputs.limits)
        self._owns = _Owns(space)
        self._assumed_start_s = START_S[inputs.case_of(space[0]).setting.profile.kind]
        self._warm_start = []
        if inputs.warm_start:
            others, results = zip(*inputs.warm_start, strict=True)
            observations = Observations.of(inputs.forecast(others), results)
            errors = np.hypot(observations.step_error, _WARM_START_ERROR)
            self._warm_start.append(replace(observations, step_error=errors))
        self._trials: Sequence[Trial] = ()
        self._scores: _Scores | None = None
        self._offered_places = np.arange(len(space))
        self._rehearsed: Rehearsed | None = None
        self._hint: Hint | None = None

    def learn_from(self, rehearsals: Sequence[Rehearsal]) -> list[Layout]:
        """Takes in all rehearsals so far, and returns the layouts that they show to be too big."""
        self._rehearsed, self._scores = Rehearsed.of(rehearsals, self._forecast_of), None
        self._hint = self._rehearsed.time_hint() if self._rehearsed else None
        return self._rehearsed.too_large if self._rehearsed else []

    def prospects(self) -> list[tuple[Layout, float]]:
        """The next pick, then the offer's most promising layouts, each with its chance to fit."""
        scores = self._cached_scores()
        order = np.argsort(-scores.promise, kind="stable")
        is_worthy = (scores.fit > _WORTH_REHEARSING) & (scores.promise > 0)
        others = order[is_worthy[order] & (order != scores.best_index)]
        return [(self._offered[n], float(scores.fit[n])) for n in (scores.best_index, *others)]

    def offer(self, candidates: Sequence[Layout], trials: Sequence[Trial]) -> None:
        """Sets the candidates and trials, and drops the cached scores if either has changed."""
        if candidates is not self._offered or trials != self._trials:
            self._trials, self._scores = trials, None
            places = list(map(self._places.get, candidates))
            self._add([x for x, place in zip(candidates, places, strict=True) if place is None])
            self._offered_places = np.array(
                [
                    self._places[x] if n is None else n
                    for x, n in zip(candidates, places, strict=True)
                ]
            )
        super().offer(candidates, trials)

    def _add(self, layouts: Sequence[Layout]) -> None:
        """Takes in neighbours that the space did not list."""
        if layouts:
            self._places |= {x: place for place, x in enumerate(layouts, len(self._forecast))}
            forecast = self._inputs.forecast([self._inputs.case_of(x) for x in layouts])
            self._forecast = Forecast.joined([self._forecast, forecast])
            steps = whole_steps(layouts, self._inputs.limits)
            self._whole_steps = np.append(self._whole_steps, steps)
            self._variants.add(layouts)
            self._owns.add(layouts)

    def choose(
        self, candidates: Sequence[Layout], study: Study, trial: FrozenTrial, rng: random.Random
    ) -> Layout:
        """Returns the candidate with the highest expected gain for each second of its trial.

        `candidates` must be the list last given to `offer`, as the scores are indexed by it.
        """
        return candidates[self._cached_scores().best_index]

    def prospect(self) -> Prospect:
        """Its next choice, and the most that any layout on offer is expected to gain.

        The models are trusted with that only after a few trials, and less as their promises fail.
        """
        scores = self._cached_scores()
        is_trusted = scores.timed >= (1 if self._inputs.is_length_stated else _LEAST_TRIALS)
        is_known = scores.timed or not self._forecast.doubt[0]
        steps_s = float(scores.trial_s[scores.best_index]) - self._start_s if is_known else 0
        gain = float(scores.gain.max()) / 2 ** self._fruitless() if is_trusted else np.inf
        return Prospect(self._offered[scores.best_index], gain, steps_s)

    def likeliest(self) -> Sequence[Layout]:
        """The layouts on offer, by their expected gain for each second."""
        scores = self._cached_scores()
        return [self._offered[n] for n in np.argsort(-scores.gain / scores.trial_s, kind="stable")]

    def reason_to_stop(self) -> str | None:
        """Says so if no layout on offer is likely to fit."""
        scores = self._cached_scores()
        if scores.tried >= _LEAST_TRIALS and scores.chance.max() < _HOPELESS:
            return f"no untried layout has a {_HOPELESS:.0%} chance to fit"
        return None

    @property
    def _start_s(self) -> float:
        """The seconds that a trial takes to start, as measured or else as assumed."""
        timed = (t.measurement for t in self._trials if t.phase == "search" and t.measurement)
        starts_s = [each.start_s for each in timed if each.start_s]
        return float(np.median(starts_s or [self._assumed_start_s]))

    def _fruitless(self) -> int:
        """The trials that were timed after the fastest, once the search is a long one."""
        speeds = [
            t.measurement.sustained_per_s * self._can_win(t.layout, t.result)
            for t in self._trials
            if t.phase == "search" and t.result and t.measurement
        ]
        return len(speeds) - 1 - int(np.argmax(speeds)) if len(speeds) >= _LONG_SEARCH else 0

    def _cached_scores(self) -> _Scores:
        """The candidates' scores for the next trial, computed once until `offer` changes them."""
        if self._scores is None:
            self._scores = self._score(self._offered_places)
        return self._scores

    def step_time_posterior(self, trials: Sequence[Trial]) -> StepTimePosterior:
        """What these trials of the search say about any layout's step time."""
        own = self._observed(_teaching(trials))
        return StepTimePosterior.after(Observations.joined([own, *self._warm_start]), self._hint)

    def _observed(self, ended: Sequence[tuple[Layout, Result]]) -> Observations:
        forecast = self._forecast_of([layout for layout, _ in ended])
        return Observations.of(forecast, [result for _, result in ended])

    def _score(self, places: Indices) -> _Scores:
        """Fits the time and memory posteriors to the trials, and scores the layouts at `places`."""
        searched = [trial for trial in self._trials if trial.phase == "search"]
        broken = chances_broken(searched, self._inputs.trusted) if self._inputs.own_knobs else None
        # A crash that a switch explains says nothing about its structure.
        ended = [
            (x, result)
            for x, result in _teaching(searched)
            if result.outcome.policy.state != "failed"
            or _chance_to_work(x.own, broken) > _EXPLAINED
        ]
        awaited = self._forecast_of([trial.layout for trial in searched if trial.result is None])
        own = self._observed(ended)
        observations = Observations.joined([own, *self._warm_start])
        step_time = StepTimePosterior.after(observations, self._hint)
        memory = MemoryPosterior.after(observations, self._forecast.doubt[0], self._rehearsed)

        timed = int(own.ran.sum())
        can_win = np.array([self._can_win(*each) for each in ended], dtype=bool)
        speeds = own.forecast.tokens[own.ran] / np.exp(step_time.log_step_s_of_seen()[:timed])
        best = speeds[can_win[own.ran]].max(initial=0)
        if len(awaited):  # assume they end as predicted, or the next pick would be much like them
            expected = awaited.tokens / np.exp(step_time.log_step_s(awaited).mean)
            expected = expected * memory.chance_to_fit(awaited, self._inputs.headroom)
            best = max(best, expected.max())

        chance = np.zeros(len(self._forecast))
        chance[[self._places[x] for x, _ in compress(ended, can_win) if x in self._places]] = 1
        offered = self._forecast.take(places)
        chance[places] = fit = self._chance_to_fit(memory, offered, places)
        variant_weight = 1 - _TRUST_IN_VARIANTS * self._variants.chance_of_faster(chance)[places]
        chance = chance[places] * (1 - memory.chance_to_crash(offered))
        chance *= self._owns.chance_to_work(broken)[places]

        kept = _worth_scoring(offered, step_time, chance * variant_weight)
        likely, odds = offered.take(kept), chance[kept]
        step = step_time.log_step_s(likely, awaited)
        log_speed = Normal(np.log(likely.tokens) - step.mean, step.spread)
        gain, trial_s = np.zeros(len(places)), np.full(len(places), self._start_s)
        if best:
            gain[kept] = odds * variant_weight[kept] * _expected_gain(log_speed, best)
        else:  # any layout that runs is a gain, and teaches more than one that fails
            gain[kept] = odds**_CAUTION * np.exp(log_speed.mean - log_speed.mean.max())
        trial_s[kept] += self._whole_steps[places[kept]] * np.exp(step.mean)
        promise = np.zeros(len(places))
        promise[kept] = gain[kept] / np.maximum(odds ** (1 if best else _CAUTION), 1e-300)
        return _Scores(
            gain, chance, trial_s, timed if best else 0, len(ended), fit, promise / trial_s
        )

    def _chance_to_fit(self, memory: MemoryPosterior, offered: Forecast, places: Indices) -> Array:
        """The chance that each layout at `places` fits. One that was rehearsed has its own peak."""
        chance = memory.chance_to_fit(offered, self._inputs.headroom)
        if self._rehearsed:
            known = memory.chance_of_rehearsed(self._rehearsed, self._inputs.headroom)
            for each, own in zip(self._rehearsed.rehearsals, known, strict=True):
                chance[places == self._places.get(each.layout, -1)] = own
        return chance

    def _can_win(self, layout: Layout, result: Result) -> bool:
        """True if the layout is in the space, and ran with enough headroom."""
        measured = result.measurement
        is_allowed = layout in self._places or self._inputs.is_allowed(layout)
        return is_allowed and bool(measured and self._inputs.has_headroom(measured))

    def _forecast_of(self, layouts: Sequence[Layout]) -> Forecast:
        """The cost models' predictions for these layouts, which may lie outside the space."""
        if all(layout in self._places for layout in layouts):
            return self._forecast.take(np.array([self._places[x] for x in layouts], dtype=np.intp))
        return self._inputs.forecast([self._inputs.case_of(x) for x in layouts])


def _worth_scoring(offered: Forecast, step_time: StepTimePosterior, chance: Array) -> Indices:
    """All of a small space. Of a large one, those that the refitted constants alone favour."""
    if len(offered) <= _MOST_SCORED:
        return np.arange(len(offered))
    scales = Scales(*offered.scales * np.array(step_time.scales)[:, None])
    promise = offered.tokens / timing(offered.work, scales).total * chance**_CHANCE_WEIGHT
    return np.sort(np.argpartition(-promise, _MOST_SCORED)[:_MOST_SCORED])


def _teaching(trials: Sequence[Trial]) -> list[tuple[Layout, Result]]:
    """The results to learn from. A failure of a layout that has also run was chance."""
    ran = {trial.layout for trial in trials if trial.measurement}
    usable = (trial for trial in trials if trial.measurement or trial.layout not in ran)
    return [(t.layout, t.result) for t in usable if t.result and t.result.outcome.policy.teaches]


def _chance_to_work(own: Sequence[OwnValue], broken: Mapping[OwnValue, float] | None) -> float:
    """The chance that none of these values is broken."""
    return 1 if broken is None else prod(1 - broken.get(pair, BROKEN) for pair in own)


class _Owns:
    """The layouts of a space, grouped by their own knobs' values."""

    def __init__(self, space: Sequence[Layout]) -> None:
        self._groups: dict[tuple[OwnValue, ...], int] = {}
        self._group = np.zeros(0, dtype=np.intp)
        self.add(space)

    def add(self, layouts: Sequence[Layout]) -> None:
        groups = [self._groups.setdefault(x.own, len(self._groups)) for x in layouts]
        self._group = np.append(self._group, groups)

    def chance_to_work(self, broken: Mapping[OwnValue, float] | None) -> Array:
        return np.array([_chance_to_work(own, broken) for own in self._groups])[self._group]


def _expected_gain(log_speed: Normal, best: float) -> Array:
    """Expected improvement (Jones et al. 1998) in log speed, over `best` tokens a second."""
    z = (log_speed.mean - np.log(best)) / log_speed.spread
    gain: Array = log_speed.spread * (z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi))
    return gain
