"""The default sampler: the layout with the highest expected gain for each second of its trial.

A gain is a rise in speed over the best so far. The layouts "on offer" are those last given to
`offer`. A posterior is a cost model's prediction, corrected by the trials. Headroom is the share of
memory that a layout must leave free to win. `places` index the layouts that have a forecast.
"""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import compress, islice
from math import prod

import numpy as np
from optuna import Study
from optuna.trial import FrozenTrial
from scipy.special import ndtr

from tuner.cost.arrays import Array, Indices, group_ids
from tuner.cost.calibration import Calibration, fitted
from tuner.cost.cases import Case
from tuner.cost.forecast import Forecast
from tuner.cost.plan import START_S, whole_steps
from tuner.cost.timing import timing
from tuner.knobs.knob import Knob, Value
from tuner.knobs.layout import Layout
from tuner.records import Measurement, Result, Trial
from tuner.search.culprits import BROKEN, OwnValue, chances_broken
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
# The knobs that buy memory with time. Variants are layouts that differ only in these.
_RECOMPUTING = {"recompute", "recompute_layers", "partition_activations"}
_RECOMPUTING |= {"recompute_block", "recompute_every", "recompute_modules"}
_LEVELS = 4  # of recomputation: none, selective, full, and full with partitioned checkpoints


@dataclass(frozen=True)
class SamplerInputs:
    """What the guided sampler needs to know about the job, beside its layouts."""

    case_of: Callable[[Layout], Case]
    limits: TrialLimits
    own_knobs: tuple[Knob, ...] = ()  # the cost models do not know these
    is_length_stated: bool = False  # by the user, who may want the search to stop at once
    headroom: float = 0
    # Whether a layout that ran is in the space, and had enough headroom.
    can_win: Callable[[Layout, Measurement], bool] = lambda *_: True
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
        self._variants = group_ids(space, _RECOMPUTING)
        self._assumed_start_s = START_S[inputs.case_of(space[0]).setting.profile.kind]
        self._warm_start = []
        if inputs.warm_start:
            others, results = zip(*inputs.warm_start, strict=True)
            observations = Observations.of(inputs.forecast(others), results)
            errors = np.hypot(observations.step_error, _WARM_START_ERROR)
            self._warm_start.append(replace(observations, step_error=errors))
        self._trials: Sequence[Trial] = ()
        self._rehearsed: Rehearsed | None = None
        self._hint: Hint | None = None

    def learn_from(self, rehearsals: Sequence[Rehearsal]) -> list[Layout]:
        """Takes in all rehearsals so far, and returns the layouts that they show to be too big."""
        vars(self).pop("_scores", None)
        self._rehearsed = Rehearsed.of(rehearsals, self._forecast_of)
        self._hint = self._rehearsed.time_hint() if self._rehearsed else None
        return self._rehearsed.too_large if self._rehearsed else []

    def prospects(self) -> list[tuple[Layout, float]]:
        """The next pick, then the offer's most promising layouts, each with its chance to fit."""
        scores = self._scores
        order = np.argsort(-scores.promise, kind="stable")
        is_worthy = (scores.fit > _WORTH_REHEARSING) & (scores.promise > 0)
        others = order[is_worthy[order] & (order != scores.best_index)]
        return [(self._offered[n], float(scores.fit[n])) for n in (scores.best_index, *others)]

    def offer(self, candidates: Sequence[Layout], trials: Sequence[Trial]) -> None:
        """Sets the candidates and trials, and drops the cached scores if either has changed."""
        if candidates is not self._offered or trials != self._trials:
            vars(self).pop("_scores", None)
        self._trials = trials
        super().offer(candidates, trials)

    def choose(self, study: Study, trial: FrozenTrial, rng: random.Random) -> Layout:
        """Returns the layout with the highest expected gain for each second of its trial."""
        return self._offered[self._scores.best_index]

    def prospect(self) -> Prospect:
        """Its next choice, and the most that any layout on offer is expected to gain.

        The models are trusted with that only after a few trials, and less as their promises fail.
        """
        scores = self._scores
        is_trusted = scores.timed >= (1 if self._inputs.is_length_stated else _LEAST_TRIALS)
        is_known = scores.timed or not self._forecast.doubt[0]
        steps_s = float(scores.trial_s[scores.best_index]) - self._start_s if is_known else 0
        gain = float(scores.gain.max()) / 2 ** self._fruitless() if is_trusted else np.inf
        return Prospect(self._offered[scores.best_index], gain, steps_s)

    def likeliest(self) -> Sequence[Layout]:
        """The layouts on offer, by their expected gain for each second."""
        scores = self._scores
        return [self._offered[n] for n in np.argsort(-scores.gain / scores.trial_s, kind="stable")]

    def reason_to_stop(self) -> str | None:
        """Says so if no layout on offer is likely to fit."""
        scores = self._scores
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

    def step_time_posterior(self, trials: Sequence[Trial]) -> StepTimePosterior:
        """What these trials of the search say about any layout's step time."""
        return StepTimePosterior.after(self._observed(_teaching(trials)), self._hint)

    def _observed(self, ended: Sequence[tuple[Layout, Result]]) -> Observations:
        """These results, followed by those of the warm start."""
        forecast = self._forecast_of([layout for layout, _ in ended])
        own = Observations.of(forecast, [result for _, result in ended])
        return Observations.joined([own, *self._warm_start])

    @cached_property
    def _scores(self) -> _Scores:
        """Fits the time and memory posteriors to the trials, and scores the layouts on offer."""
        searched = [trial for trial in self._trials if trial.phase == "search"]
        broken = chances_broken(searched, self._inputs.trusted) if self._inputs.own_knobs else None
        chance_to_work = cache(partial(_chance_to_work, broken))
        # A crash that a switch explains says nothing about its structure.
        ended = [
            (x, result)
            for x, result in _teaching(searched)
            if result.outcome.policy.state != "failed" or chance_to_work(x.own) > _EXPLAINED
        ]
        awaited = self._forecast_of([trial.layout for trial in searched if trial.result is None])
        observations = self._observed(ended)
        step_time = StepTimePosterior.after(observations, self._hint)
        memory = MemoryPosterior.after(observations, self._forecast.doubt[0], self._rehearsed)

        own = observations.take(slice(len(ended)))
        timed = int(own.ran.sum())
        can_win = np.array([self._can_win(*each) for each in ended], dtype=bool)
        speeds = own.forecast.tokens[own.ran] / np.exp(step_time.log_step_s_of_seen()[:timed])
        best = speeds[can_win[own.ran]].max(initial=0)
        if len(awaited):  # assume they end as predicted, or the next pick would be much like them
            expected = awaited.tokens / np.exp(step_time.log_step_s(awaited).mean)
            expected = expected * memory.chance_to_fit(awaited, self._inputs.headroom)
            best = max(best, expected.max())

        places = self._places_of(self._offered)
        offered = self._forecast.take(places)
        fit = self._chance_to_fit(memory, offered, places)
        winners = self._places_of([x for x, _ in compress(ended, can_win)])
        variant_weight = 1 - _TRUST_IN_VARIANTS * self._chance_of_faster(places, fit, winners)
        chance = fit * (1 - memory.chance_to_crash(offered))
        chance *= [chance_to_work(x.own) for x in self._offered] if broken is not None else 1

        kept = _worth_scoring(offered, step_time, chance * variant_weight)
        likely, odds = offered.take(kept), chance[kept]
        step = step_time.log_step_s(likely, awaited)
        log_speed = Normal(np.log(likely.tokens) - step.mean, step.spread)
        gain, trial_s = np.zeros(len(places)), np.full(len(places), self._start_s)
        if best:
            gain[kept] = odds * variant_weight[kept] * _expected_gain(log_speed, best)
        else:  # any layout that runs is a gain, and teaches more than one that fails
            gain[kept] = odds**_CAUTION * np.exp(log_speed.mean - log_speed.mean.max())
        steps = whole_steps([self._offered[n] for n in kept], self._inputs.limits)
        trial_s[kept] += steps * np.exp(step.mean)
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

    def _chance_of_faster(self, places: Indices, fit: Array, winners: Indices) -> Array:
        """For each of `places`, the highest chance to run among its variants that recompute less.

        Recomputing buys memory with time. It can win only where a variant with less cannot run.
        """
        x, known = self._forecast.knobs, np.append(places, winners)
        levels = (x.selective + 2 * x.full + x.partition_activations)[known].astype(int)
        _, groups = np.unique(self._variants[known], return_inverse=True)
        above = np.zeros((len(known), _LEVELS + 1))
        np.maximum.at(above, (groups, levels + 1), np.append(fit, np.ones(len(winners))))
        chance: Array = np.maximum.accumulate(above, axis=1)[groups, levels]
        return chance[: len(places)]

    def _can_win(self, layout: Layout, result: Result) -> bool:
        return bool(result.measurement and self._inputs.can_win(layout, result.measurement))

    def _places_of(self, layouts: Sequence[Layout]) -> Indices:
        """The places of these layouts. One that the space did not list gets its forecast now."""
        places = [self._places.setdefault(x, len(self._places)) for x in layouts]
        if new := list(islice(self._places, len(self._forecast), None)):
            more = self._inputs.forecast([self._inputs.case_of(x) for x in new])
            self._forecast = Forecast.joined([self._forecast, more])
            self._variants = np.append(self._variants, group_ids(new, _RECOMPUTING))
        return np.array(places, dtype=np.intp)

    def _forecast_of(self, layouts: Sequence[Layout]) -> Forecast:
        """The cost models' predictions for these layouts, which may lie outside the space."""
        places = self._places_of(layouts)  # first, as it may extend the forecast
        return self._forecast.take(places)


def _worth_scoring(offered: Forecast, step_time: StepTimePosterior, chance: Array) -> Indices:
    """All of a small space. Of a large one, those that the refitted constants alone favour."""
    if len(offered) <= _MOST_SCORED:
        return np.arange(len(offered))
    scales = offered.scales * np.array([*step_time.scales.values()])[:, None]
    step_s = timing(offered.knobs, offered.work, scales).total
    promise = offered.tokens / step_s * chance**_CHANCE_WEIGHT
    return np.sort(np.argpartition(-promise, _MOST_SCORED)[:_MOST_SCORED])


def _teaching(trials: Sequence[Trial]) -> list[tuple[Layout, Result]]:
    """The results to learn from. A failure of a layout that has also run was chance."""
    ran = {trial.layout for trial in trials if trial.measurement}
    usable = (trial for trial in trials if trial.measurement or trial.layout not in ran)
    return [(t.layout, t.result) for t in usable if t.result and t.result.outcome.policy.teaches]


def _chance_to_work(broken: Mapping[OwnValue, float] | None, own: Sequence[OwnValue]) -> float:
    """The chance that none of these values is broken."""
    return 1 if broken is None else prod(1 - broken.get(pair, BROKEN) for pair in own)


def _expected_gain(log_speed: Normal, best: float) -> Array:
    """Expected improvement (Jones et al. 1998) in log speed, over `best` tokens a second."""
    z = (log_speed.mean - np.log(best)) / log_speed.spread
    gain: Array = log_speed.spread * (z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi))
    return gain
