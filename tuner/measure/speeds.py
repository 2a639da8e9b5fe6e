"""The model of a study: each layout's speed, from all of its launches.

A launch's log speed is its layout's, plus an offset that it shares with the launches of its day and
of its nodes, plus the error of its own steps, plus noise between launches. The size of that noise,
the spread, is learned from repeats: the model is fitted for each of `SPREADS` by weighted least
squares, and each fit counts by its posterior probability. Differences of logarithms are shares.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import ndtr

from tuner.knobs.layout import Layout
from tuner.measure.level import Array
from tuner.records import Trial
from tuner.spec.schema import TrialLimits

CONFIDENCE = 0.95
# On an H200, launches that the GPU limits repeat within 0.2 to 1.3%, and others within 14%.
SPREADS = np.array([0.002, 0.006, 0.015, 0.045, 0.11, 0.25])
_SPREAD_CHANCES = np.array([0.48, 0.19, 0.17, 0.14, 0.017, 0.003])
# A young launch's level is off by this over its steps, or its seconds if those are more.
_WANDER = 0.5
# The rest is assumed.
_LEAST_APART = 0.03  # how far two layouts are expected to differ, however alike they measure
_OTHER_DAY, _OTHER_NODES = 0.25, 0.1
_QUICK_ERROR = 0.01  # of a launch with short steps or a warm start, beyond the bias of all such
_DISTURBED, _DISTURBED_CHANCE = 4, 0.03  # in standard deviations; a neighbour only slows a launch
_SAME_BATCHES = 3  # Student's t of the correlation between two launches' steps


class Interval(NamedTuple):
    """An estimate with its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Run:
    """A launch that was timed."""

    trial: Trial
    layout: Layout  # without the knobs that have no effect in it
    speed: float  # its logarithm
    error: float  # from the noise between its steps
    wander: float  # from where its level would have gone
    times_s: tuple[float, ...]  # of every applied step, as it ran
    start: int  # the first of those after the warm-up
    start_s: float  # from the launch to the end of its first step
    shares_batches: bool = False  # then the two errors leave out what others share

    @classmethod
    def of(cls, trial: Trial) -> Self:
        """The trial must have a measurement."""
        found = trial.measurement
        assert trial.result is not None
        assert found is not None
        steps = [step for step in trial.result.steps if step.is_applied]
        times_s = tuple(step.step_s for step in steps) or found.steps_s
        start = next((n for n, step in enumerate(steps) if step.is_timed), 0)
        wander = _WANDER / len(times_s) / max(1, statistics.median(times_s)) if steps else 0
        layout, speed = trial.layout.effective(), math.log(found.sustained_per_s)
        return cls(trial, layout, speed, found.mean_error, wander, times_s, start, found.start_s)

    def whole_steps_s(self, limits: TrialLimits) -> float:
        """The least seconds that a whole launch of its layout steps for, after its start."""
        found = self.trial.measurement
        assert found is not None
        return (limits.least_steps(found.sustained_s) - 1) * found.sustained_s

    def least_s(self, limits: TrialLimits) -> float:
        """What it cost until it could first have ended."""
        return self.start_s + sum(self.times_s[1 : limits.warmup_steps + limits.steps])

    @property
    def variance(self) -> float:
        """Of its log speed, but for the noise between launches."""
        return self.error**2 + self.wander**2 + _QUICK_ERROR**2 * (not self.trial.is_whole)


class Speeds:
    """The posterior of the layouts' log speeds, under the conditions of the last run."""

    def __init__(self, runs: Sequence[Run]) -> None:
        runs, batch_error = _paired(runs)
        # A layout that has run whole goes by those runs alone. Its others show the bias of all.
        kinds = list(dict.fromkeys((run.layout, run.trial.is_whole) for run in runs))
        places = {kind: place for place, kind in enumerate(kinds)}
        self._places = {x: places.get((x, True), place) for (x, _), place in places.items()}
        rows = np.array([places[run.layout, run.trial.is_whole] for run in runs])
        speeds = np.array([run.speed for run in runs])
        self.runs = runs
        variances = np.array([run.variance for run in runs]) + SPREADS[:, None] ** 2
        disturbed = _disturbed(runs, speeds, variances)
        weights, offsets = ~disturbed / variances, _offsets(runs, batch_error)
        fits = [_fit(rows, speeds, each, offsets) for each in weights]
        self._means, self._own, self._shared, scores = map(np.array, zip(*fits, strict=True))
        scores += np.log(_SPREAD_CHANCES) + math.log(_DISTURBED_CHANCE) * disturbed.sum(axis=1)
        self.chances = np.exp(scores - scores.max()) / np.exp(scores - scores.max()).sum()
        self._likeliest = int(self.chances.argmax())
        self.is_disturbed: list[bool] = disturbed[self._likeliest].tolist()  # for each run
        quick = np.array([not is_whole for _, is_whole in kinds])
        pairs = [(n, self._places[x]) for n, (x, _) in enumerate(kinds) if self._places[x] != n]
        if pairs:
            gaps = np.array([self._means[:, whole] - self._means[:, own] for own, whole in pairs])
            self._means[:, quick] += gaps.mean(axis=0)[:, None]
            self._own[:, quick] += gaps.var(axis=0)[:, None]
            links = [self._shared[:, whole] - self._shared[:, own] for own, whole in pairs]
            self._shared[:, quick] += np.mean(links, axis=0)[:, None]

    def mean(self, layout: Layout) -> float:
        """A layout's log speed."""
        return float(self._means[self._likeliest, self._places[layout]])

    def interval(self, layout: Layout, over: Layout | None = None) -> Interval:
        """A layout's speed, or its ratio to that of `over`."""
        n, value = self._places[layout], self.mean(layout) - (self.mean(over) if over else 0)
        means, variances = self._means[:, n], self._own[:, n] + (self._shared[:, n] ** 2).sum(1)
        rounding = self._rounding(layout)
        if over is not None:
            means, variances = (each[:, 0] for each in self._leads(layout, [over]))
            rounding = math.hypot(rounding, self._rounding(over))

        def bound(share: float) -> float:
            def beyond(x: float) -> float:
                return (
                    float(self.chances @ ndtr((x - means) / np.sqrt(variances + rounding**2 / 12)))
                    - share
                )

            return math.exp(brentq(beyond, means.min() - 20, means.max() + 20))

        tail = (1 - CONFIDENCE) / 2
        value = math.exp(value)
        return Interval(value, min(value, bound(tail)), max(value, bound(1 - tail)))

    def chance_within(self, share: float, layout: Layout, rivals: Sequence[Layout]) -> float:
        """The chance that none of the rivals is faster than the layout by more than `share`."""
        leads, variances = self._leads(layout, rivals)
        chances = ndtr((leads + math.log1p(share)) / np.sqrt(variances))
        return float(self.chances @ chances.prod(axis=1))

    def shifts(
        self, measured: Layout, variance: Array, leader: Layout, rivals: Sequence[Layout]
    ) -> tuple[Array, Array]:
        """The leader's lead over each rival, and how far one more measurement would move it.

        That measurement has a `variance` for each spread, and the results a row.
        """
        n, first, others = self._places[measured], self._places[leader], self._at(rivals)
        covariance = np.einsum("slk,sk->sl", self._shared, self._shared[:, n])
        covariance[:, n] += self._own[:, n]
        moves = covariance / np.sqrt(covariance[:, n] + variance)[:, None]
        return self._leads(leader, rivals)[0], np.abs(moves[:, [first]] - moves[:, others])

    def _rounding(self, layout: Layout) -> float:
        """The log's last digit, as a share of the layout's step. No repeat averages that out."""
        timed = [(run.layout, x) for run in self.runs if (x := run.trial.measurement)]
        # One format serves all trials, and a time such as 0.10 may be printed as 0.1.
        resolution_s = min(each.resolution_s for _, each in timed)
        return resolution_s / next(each.sustained_s for x, each in timed if x == layout)

    def _at(self, layouts: Sequence[Layout]) -> list[int]:
        return [self._places[x] for x in layouts]

    def _leads(self, layout: Layout, rivals: Sequence[Layout]) -> tuple[Array, Array]:
        """The mean and the variance of its lead over each rival, with a row for each spread.

        The fastest of noisy layouts was partly lucky, so a lead shrinks by the share of the
        layouts' differences that noise would explain. Few layouts cannot show that to be over half.
        """
        own, others = self._at([layout]), self._at(rivals)
        shared = ((self._shared[:, own] - self._shared[:, others]) ** 2).sum(axis=2)
        variances = self._own[:, own] + self._own[:, others] + shared
        leads = self._means[:, own] - self._means[:, others]
        apart = 2 * self._means.var(axis=1, keepdims=True) + _LEAST_APART**2
        kept = np.maximum(apart / (apart + variances), 0.5)
        return kept * leads, kept * variances


def _paired(runs: Sequence[Run]) -> tuple[list[Run], float]:
    """Compares each run step for step with the fastest whole one, if their steps vary together.

    They then read the same batches, and the error of that run is one that they share. It is
    returned too.
    """
    whole = [run for run in runs if run.trial.is_whole]
    if not whole:
        return list(runs), 0
    first, found = max(whole, key=lambda run: run.speed - run.error), list(runs)
    for place, run in enumerate(runs):
        is_alike = run.trial.is_whole and run.layout.gbs == first.layout.gbs and run is not first
        own = np.array(run.times_s[run.start : len(first.times_s)])
        theirs = np.array(first.times_s[run.start : len(run.times_s)])
        if not is_alike or len(own) < 3 or np.ptp(own) * np.ptp(theirs) == 0:
            continue
        r = float(np.corrcoef(own, theirs)[0, 1])
        error = float((own / own.mean() - theirs / theirs.mean()).std(ddof=1)) / len(own) ** 0.5
        if r * math.sqrt((len(own) - 2) / (1 + 1e-9 - r * r)) > _SAME_BATCHES and error < run.error:
            speed = first.speed + math.log(theirs.sum() / own.sum())
            found[place] = replace(run, speed=speed, error=error, wander=0, shares_batches=True)
    if any(run.shares_batches for run in found):
        exact = replace(first, error=0, wander=0, shares_batches=True)
        found = [exact if run is first else run for run in found]
    return found, math.sqrt(first.variance)


def _offsets(runs: Sequence[Run], batch_error: float) -> Array:
    """A column for each offset that runs share, with its standard deviation in their rows."""
    columns = [[batch_error * run.shares_batches for run in runs]]
    for part, size in enumerate((_OTHER_DAY, _OTHER_NODES)):
        own = [run.trial.conditions[part] for run in runs]
        others = (each for each in dict.fromkeys(own) if each != own[-1])
        columns += [[size * (each == other) for each in own] for other in others]
    return np.array(columns, dtype=np.float64).T


def _disturbed(runs: Sequence[Run], speeds: Array, variances: Array) -> NDArray[np.bool_]:
    """For each spread, the runs that it cannot explain: far slower than their fastest repeat."""
    repeats = defaultdict[Hashable, list[int]](list)
    for place, run in enumerate(runs):
        repeats[run.layout, run.trial.is_whole, run.trial.conditions].append(place)
    fastest = np.zeros(len(runs), dtype=np.intp)
    for places in repeats.values():
        fastest[places] = places[speeds[places].argmax()]
    usual = np.sqrt(variances + variances[:, fastest])
    return np.asarray(speeds[fastest] - speeds > _DISTURBED * usual)


def _fit(
    rows: NDArray[np.intp], speeds: Array, weights: Array, offsets: Array
) -> tuple[Array, Array, Array, float]:
    """Weighted least squares of the runs' speeds on their layouts, `rows`, and their offsets.

    Returns each layout's mean, the variance that is its own, a factor of the covariance that the
    offsets add, and the log likelihood.
    """
    totals = np.bincount(rows, weights)
    columns = np.column_stack([speeds, offsets])
    means = np.array([np.bincount(rows, weights * each) for each in columns.T]).T / totals[:, None]
    within = (columns - means[rows]) * np.sqrt(weights)[:, None]
    y, x = within[:, 0], within[:, 1:]
    root = np.linalg.inv(np.linalg.cholesky(np.eye(x.shape[1]) + x.T @ x))
    explained, shared = root @ x.T @ y, means[:, 1:] @ root.T
    score = np.log(weights[weights > 0] / (2 * math.pi)).sum() - np.log(totals).sum()
    score += explained @ explained - y @ y + 2 * np.log(np.diag(root)).sum()
    return means[:, 0] - shared @ explained, 1 / totals, shared, float(score / 2)
