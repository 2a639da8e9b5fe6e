"""Who won a final, and how sure that is.

The final runs the search's fastest layouts (the finalists) again, in turns. Screening sets aside
runs that other work seems to have slowed; the rest count. The baseline is the user's present
layout.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from scipy.special import ndtri, stdtrit

from tuner.records import Trial, rate
from tuner.results.final import Final, Finalist
from tuner.results.layout_results import LayoutResult
from tuner.results.race import LONE_RUN_ERROR, NEVER_TIED
from tuner.results.screening import ScreenedRuns, log_speed, measured

CONFIDENCE = 0.95
_Z_SCORE = float(ndtri((1 + CONFIDENCE) / 2))
_ALWAYS_TIED = 0.005
_FOR_MEMORY = 0.01  # the most speed that a tie gives up for a lower peak
_UNSURE = 0.05  # a rival that may be faster by this leaves the final without a sure winner
_LEAST_ERROR = 0.0025  # of a mean of runs, however well they agree


class Interval(NamedTuple):
    """An estimate with its 95% confidence interval."""

    value: float
    low: float | None  # None where there is no final
    high: float | None


@dataclass(frozen=True)
class FinalistResult:
    """One finalist's speed in the final, and the runs that it rests on."""

    layout_result: LayoutResult
    trial: Trial  # the middle one of its runs
    runs: tuple[Trial, ...]  # those that count
    tokens_per_s: Interval
    is_tied: bool  # for first place
    set_aside: tuple[Trial, ...] = ()  # runs that disagree with those

    def __str__(self) -> str:
        """Its mean speed over the counted runs, with the middle run's memory peak."""
        middle = measured(self.trial)
        if self.set_aside and len(self.runs) == 1:
            times = sorted(measured(run).sustained_s for run in (*self.runs, *self.set_aside))
            return f"{middle}, in the fastest of runs that took up to {rate(times[-1])} s a step"
        step_s = statistics.geometric_mean(measured(run).step_s for run in self.runs)
        mean_s = middle.tokens_per_step / self.tokens_per_s.value
        mean = replace(middle, steps_s=(step_s,), mean_s=mean_s)
        return f"{mean}, over {len(self.runs)} runs" if len(self.runs) > 1 else str(mean)


@dataclass(frozen=True)
class Verdict:
    """The result of a decided final."""

    results: tuple[FinalistResult, ...]  # the winner, then the others by speed
    speedup: Interval | None  # the winner's, over the baseline
    too_close: tuple[FinalistResult, ...]  # not surely slower, and perhaps much faster
    is_disturbed: bool = False  # its runs still disagreed when it ended

    @property
    def winner(self) -> FinalistResult:
        """The finalist that won."""
        return self.results[0]


class _Margins:
    """Half-widths of 95% intervals on the logarithm of speed.

    `screened` has every finalist's runs. The log rounds step times to `resolution_s` seconds.
    """

    def __init__(self, screened: Sequence[ScreenedRuns], resolution_s: float) -> None:
        self._resolution_s = resolution_s
        self._with_drift = _t_margin([list(map(log_speed, each.counted)) for each in screened])
        without_drift = _t_margin([each.log_speeds for each in screened], fitted=1)
        self._in_turns = min(self._with_drift, without_drift or math.inf)

    def of(self, each: ScreenedRuns) -> float:
        """The margin on one finalist's speed."""
        return self._margin(each, self._with_drift)

    def of_ratio(self, one: ScreenedRuns, other: ScreenedRuns) -> float:
        """The margin on the ratio of two finalists' speeds. Runs in turns cancel a steady drift."""
        return math.hypot(self._margin(one, self._in_turns), self._margin(other, self._in_turns))

    def _margin(self, each: ScreenedRuns, one_run: float) -> float:
        """One finalist's margin, given the margin `one_run` that a single run would have.

        It is the larger of the errors between and within runs, widened by the log's rounding and by
        the doubt that disagreeing runs leave.
        """
        runs = [measured(run) for run in each.counted]
        errors = [run.error if run.mean_error is None else run.mean_error for run in runs]
        least = _LEAST_ERROR if len(runs) > 1 else LONE_RUN_ERROR
        within = _Z_SCORE * math.hypot(math.hypot(*errors) / len(runs), least)
        rounding = _Z_SCORE * self._resolution_s / math.sqrt(12) / runs[0].step_s
        between = one_run / math.sqrt(len(runs))
        return math.hypot(max(between, within), rounding) + each.doubt


def _t_margin(samples: Sequence[Sequence[float]], fitted: int = 0) -> float:
    """Student's margin for one run, from one variance pooled over the finalists.

    `samples` has each finalist's log speeds. `fitted` counts the parameters already fitted to them,
    such as a drift's slope. The margin is 0 if no degree of freedom is left.
    """
    freedom = sum(len(logs) - 1 for logs in samples) - fitted
    if freedom < 1:
        return 0
    squares = sum((x - statistics.fmean(logs)) ** 2 for logs in samples for x in logs)
    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(squares / freedom)


def verdict_of(final: Final, resolution_s: float = 0) -> Verdict | None:
    """Picks the final's winner, or returns None if the final is undecided or none can win.

    Intervals are Student's t on the logarithms of speed. The log rounds step times to
    `resolution_s`.
    """
    if not final.is_decided:
        return None
    screened = dict(zip(final.finalists, final.screened, strict=True))
    margins = _Margins(final.screened, resolution_s)
    means = {each: runs.log_speed for each, runs in screened.items()}
    guesses = {
        each: means[each] + (0 if _is_beaten_twice(each, means) else runs.faster_by)
        for each, runs in screened.items()
    }
    by_speed = sorted(final.finalists, key=lambda each: -guesses[each])
    fastest = next((each for each in by_speed if each.can_win), None)
    if fastest is None:
        return None
    gaps = {each: guesses[fastest] - guesses[each] for each in by_speed if each.can_win}
    gap_margins = {each: margins.of_ratio(screened[each], screened[fastest]) for each in gaps}
    close = [each for each, gap in gaps.items() if gap <= max(gap_margins[each], _ALWAYS_TIED)]
    is_older = fastest.runs[0].conditions[0] is None  # such a study keeps the winner that it had
    widest_gap = NEVER_TIED if is_older else _FOR_MEMORY
    for_memory = (each for each in close if gaps[each] <= widest_gap)
    winner = min(for_memory, key=lambda each: each.layout_result.peak_mib)
    if not is_older:
        near = (each for each in close if gaps[each] <= NEVER_TIED)
        winner = next((each for each in near if _is_better_proven(each, winner, screened)), winner)
    unsure = [
        e
        for e in close
        if e is not winner and (gaps[e] > NEVER_TIED or gap_margins[e] - gaps[e] > _UNSURE)
    ]
    tied = [each for each in close if each not in unsure]
    results = {}
    for each in (winner, *by_speed):
        counted = screened[each].counted
        results[each] = FinalistResult(
            each.layout_result,
            trial=sorted(counted, key=log_speed)[(len(counted) - 1) // 2],
            runs=counted,
            tokens_per_s=_interval(means[each], margins.of(screened[each])),
            is_tied=each in tied and len(tied) > 1,
            set_aside=tuple(run for run in each.runs if run not in counted),
        )
    speedup = None
    if baseline := next((each for each in by_speed if each.layout_result.is_baseline), None):
        width = 0 if baseline is winner else margins.of_ratio(screened[winner], screened[baseline])
        speedup = _interval(means[winner] - means[baseline], width)
    too_close = tuple(results[each] for each in unsure)
    return Verdict(tuple(results.values()), speedup, too_close, final.is_disturbed)


def _is_beaten_twice(finalist: Finalist, means: Mapping[Finalist, float]) -> bool:
    """True if a rival that may win was faster both in the final and in the search.

    `means` has each finalist's mean log speed in the final.
    """
    searched = finalist.layout_result.measurement.sustained_per_s
    return any(
        rival.can_win
        and mean > means[finalist]
        and rival.layout_result.measurement.sustained_per_s > searched
        for rival, mean in means.items()
    )


def _is_better_proven(
    rival: Finalist, leader: Finalist, screened: Mapping[Finalist, ScreenedRuns]
) -> bool:
    """True if the lead rests on one run that nothing confirms, unlike the rival's speed.

    The rival must have been faster in the search too. A lone fastest run may be luck.
    """
    leaders, rivals = screened[leader], screened[rival]
    searched = [each.layout_result.measurement.sustained_per_s for each in (rival, leader)]
    is_lone = len(leaders.counted) == 1 and leaders.doubt > 0
    return is_lone and len(rivals.counted) > 1 and searched[0] > searched[1]


def _interval(log: float, margin: float) -> Interval:
    """Converts a logarithm, and the half-width around it, to an interval on the plain scale."""
    return Interval(math.exp(log), math.exp(log - margin), math.exp(log + margin))
