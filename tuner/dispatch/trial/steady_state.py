"""Where a trial's warm-up ends, and what a step costs after it.

Times are compared as logarithms, so each threshold is a share of a step. Throughout, `times` are
step times in seconds, `logs` their logarithms and `count` their number. `start` is the index of the
first steady step, and `band` is how far a typical step may be from the steady level. A stall is a
run of slow steps after `start`.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from tuner.records import LATE_WARMUP

_FEW = 3  # the fewest steps that show a steady level
_LEAST_BAND, _BAND_OF_FEW = 0.03, 0.05  # a step within this of the level is typical
_LEAST_FALL = 0.01
_LONG_STALL = 0.25  # worth running on, to see whether it recurs
_SIMILAR_RATIO = 3  # a stall recurs if another is at least a third as long
_QUARTILE_OF_DIFFERENCES = 0.45  # of |a - b| for two normal draws, in standard deviations


@dataclass(frozen=True)
class SteadyState:
    """The steady part of a trial's step times."""

    start: int  # the index of the first steady step
    mean_s: float  # with recurring stalls, and without a lone one
    error: float  # the mean's standard error, as a share of it
    is_falling: bool  # the last steps were still getting faster
    is_open: bool  # more steps would tell whether the warm-up is over, or a stall recurs


@dataclass(frozen=True)
class _Stall:
    """Consecutive slow steps."""

    steps: range
    lost_s: float


def steady_state(times: Sequence[float]) -> SteadyState:
    """Finds where the warm-up ends, and the mean step time after it.

    `times` must not be empty. They leave out steps that the optimizer skipped, and the fixed
    warm-up, the first steps that are never timed.
    """
    logs, count = [math.log(each) for each in times], len(times)
    noise, late_noise = _noise(logs), _noise(logs[-max(2 * _FEW, count // 2) :])
    if noise and late_noise is not None and noise > _SIMILAR_RATIO * late_noise:
        noise = late_noise  # the warm-up inflated the first estimate
    band = max(_LEAST_BAND, 3 * noise) if noise is not None else _BAND_OF_FEW
    # Warm-up only adds time, so the steady level is the lowest that some tail keeps.
    tails = {max(0, count - length) for length in (_FEW, 5, 9, count // 2 + _FEW, count)}
    level = min(statistics.median_low(logs[first:]) for first in tails)
    start = next(index for index, log in enumerate(logs) if log <= level + band)
    stalls = _stalls(times, start, band)
    if len(stalls) > 1 and _have_ceased(stalls, count):  # as when each new shape is compiled
        start, stalls = stalls[-1].steps.stop, []
    slow = {index for stall in stalls for index in stall.steps}
    typical = [logs[index] for index in range(start, count) if index not in slow]
    is_falling = _is_falling(typical, band, noise or 0) or (start > 0 and count - start < 2)
    lone = _lone_stall(stalls, count)
    mean_s, error = _mean(times, start, [each for each in stalls if each is not lone], lone)
    is_open = start > count - start or _may_recur(stalls, mean_s, count)
    return SteadyState(start, mean_s, error, is_falling, is_open)


def _noise(logs: Sequence[float]) -> float | None:
    """Estimates the standard deviation of log step times, robust to trends and frequent stalls.

    Returns None if there are too few steps.
    """
    if len(logs) < 2 * _FEW:
        return None
    found = []
    for lag in (1, 2):
        changes = [after - before for before, after in zip(logs, logs[lag:], strict=False)]
        trend = statistics.median_low(changes)
        sizes = sorted(abs(change - trend) for change in changes)[1:]  # without the median's 0
        found.append(sizes[len(sizes) // 4] / _QUARTILE_OF_DIFFERENCES)
    # Two estimates of the same noise, unless every other step stalls.
    return min(found) if max(found) > _SIMILAR_RATIO * min(found) else statistics.fmean(found)


def _stalls(times: Sequence[float], start: int, band: float) -> list[_Stall]:
    """Finds the runs of slow steps from `start` on, leaving out those far below the longest."""
    usual_s, found = statistics.median_low(times[start:]), list[_Stall]()
    for index in range(start, len(times)):
        if math.log(times[index] / usual_s) > 1.5 * band:
            lost_s, first = times[index] - usual_s, index
            if found and found[-1].steps.stop == index:
                before = found.pop()
                lost_s, first = lost_s + before.lost_s, before.steps.start
            found.append(_Stall(range(first, index + 1), lost_s))
    longest_s = max((stall.lost_s for stall in found), default=0)
    return [stall for stall in found if stall.lost_s * _SIMILAR_RATIO >= longest_s]


def _have_ceased(stalls: Sequence[_Stall], count: int) -> bool:
    """Returns True if the stalls, two or more, came early and then stopped, so were warm-up."""
    end = stalls[-1].steps.stop
    widest = max(after.steps.start - before.steps.start for before, after in pairwise(stalls))
    return end <= LATE_WARMUP and count - end > max(_FEW * widest, LATE_WARMUP)


def _lone_stall(stalls: Sequence[_Stall], count: int) -> _Stall | None:
    """Returns the only stall, if there is just one. A slowdown that lasts to the end is not one."""
    if len(stalls) != 1 or (stalls[0].steps.stop == count and len(stalls[0].steps) >= _FEW):
        return None
    return stalls[0]


def _may_recur(stalls: Sequence[_Stall], mean_s: float, count: int) -> bool:
    """Returns True if more steps are needed to tell whether a long stall recurs.

    That holds until the third stall, or a quiet stretch longer than their period could be.
    """
    if not 0 < len(stalls) < _FEW or max(each.lost_s for each in stalls) < _LONG_STALL * mean_s:
        return False
    first, last = stalls[0].steps.start, stalls[-1].steps.start
    period = last - first or first + _FEW  # with the fixed warm-up before it
    return count - stalls[-1].steps.stop <= max(period + 1, LATE_WARMUP)


def _is_falling(logs: Sequence[float], band: float, noise: float) -> bool:
    """Returns True if the last step, or the second half of the steps, is clearly faster."""
    if len(logs) < 2:
        return False
    if logs[-1] < statistics.median_low(logs[-1 - _FEW : -1]) - 1.5 * band:
        return True
    half = len(logs) // 2
    fall = statistics.fmean(logs[:half]) - statistics.fmean(logs[-half:])
    least = max(_LEAST_FALL, 4 * noise * math.sqrt(2 / half)) if half >= _FEW else _LEAST_BAND
    return fall > least and half > 1


def _mean(
    times: Sequence[float], start: int, stalls: Sequence[_Stall], lone: _Stall | None
) -> tuple[float, float]:
    """Returns the mean step time in seconds, and its standard error as a share of it.

    The `stalls` count towards it, and the `lone` one, which did not recur, is left out.
    """
    left_out, stalled_s = set(lone.steps if lone else ()), 0.0
    if period := _period(stalls, range(start, len(times))):
        # A regular stall counts at its own rate, wherever the trial happened to end.
        left_out = {index for stall in stalls for index in stall.steps}
        stalled_s = statistics.fmean(stall.lost_s for stall in stalls) / period
    counted = [times[index] for index in range(start, len(times)) if index not in left_out]
    mean_s = statistics.fmean(counted) + stalled_s
    return mean_s, _standard_error(counted if len(counted) >= _FEW else times[start:]) / mean_s


def _period(stalls: Sequence[_Stall], steps: range) -> int | None:
    """Returns the steps from one stall to the next, if they recur regularly throughout `steps`."""
    gaps = {after.steps.start - before.steps.start for before, after in pairwise(stalls)}
    if len(gaps) != 1:
        return None
    quiet = max(stalls[0].steps.start - steps.start, steps.stop - stalls[-1].steps.stop)
    return period if quiet < (period := gaps.pop()) else None


def _standard_error(times: Sequence[float]) -> float:
    """The standard error of the mean, in seconds."""
    mean_s = statistics.fmean(times)
    squares = sum((each - mean_s) ** 2 for each in times)
    return math.sqrt(squares / max(1, len(times) - 1) / len(times))
