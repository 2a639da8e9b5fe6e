"""The model of one launch: a warm-up, a level, and noise between steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_FEWEST = 3  # steps that show a level, and repeats that show a period
_WARMUP_SHARE = 0.75  # the most of a launch that may be warm-up
_LONGEST_PERIOD = 25
_HICCUP = 5  # standard deviations of the other steps
_FALL = 0.1  # from one half of the steps to the other
_LONE_STEP_ERROR = 0.01  # assumed, as one step shows no noise


@dataclass(frozen=True)
class Level:
    """The step time that a launch settled at."""

    start: int  # the index of the first step after the warm-up
    mean_s: float
    error: float  # the mean's standard error, as a share of it
    is_falling: bool  # the steps after `start` were still getting faster


def level_of(times_s: Sequence[float], tokens: Sequence[float] = ()) -> Level:
    """The mean of the steps after the warm-up, with stalls that recur and without a lone one.

    A step that its `tokens` make slow is neither warm-up nor a stall.
    """
    times = np.array(times_s, dtype=np.float64)
    times -= _cycle(times)
    even = times - _of_tokens(times, np.array(tokens))
    start = _warmup(even)
    steady, even = (each[start:][~_hiccup(even[start:])] for each in (times, even))
    mean_s, count = float(steady.mean()), len(steady)
    if count == 1:
        return Level(start, mean_s, _LONE_STEP_ERROR, False)
    # The scatter alone hides drift, which the two halves' gap shows, and stalls with no period,
    # which lift the mean over the median and may be the cluster's.
    fall = float(even[: count // 2].mean() - even[count // 2 :].mean())
    scatter = float(steady.std(ddof=1)) / math.sqrt(count)
    error = max(scatter, abs(fall) / math.sqrt(2), mean_s - float(np.median(steady)))
    noise = float(np.median(np.abs(np.diff(even))))
    is_falling = bool(fall > _FALL * mean_s and even[-1] < np.median(even) - noise / 2)
    return Level(start, float(f"{mean_s:.12g}"), error / mean_s, is_falling)


def _cycle(times: Array) -> Array:
    """What a stall of a fixed period adds to each step, less its mean.

    So it counts at its own rate wherever the launch ends, and is no noise. The period is the one
    that explains the second half best by the Bayesian information criterion, and 1 is none.
    """
    steps = np.arange(len(times))
    late, count = times[len(times) // 2 :], len(times) - len(times) // 2

    def fit(period: int) -> tuple[float, Array]:
        phases = steps[-count:] % period
        means = np.bincount(phases, late) / np.bincount(phases)
        misfit = np.mean((late - means[phases]) ** 2) + (1e-6 * late[0]) ** 2
        score = count * math.log(misfit) + 2 * period * math.log(count)
        return score, (means - means.mean())[steps % period]

    periods = range(1, max(1, min(_LONGEST_PERIOD, count // _FEWEST)) + 1)
    return min(map(fit, periods), key=lambda each: each[0])[1]


def _of_tokens(times: Array, tokens: Array) -> Array | float:
    """What a batch's size adds to each step, less its mean: at most twice its proportion."""
    late = slice(len(times) // 2 - 1, None)  # after most of a warm-up
    if len(tokens) != len(times) or np.ptp(tokens[late]) == 0:
        return 0
    most = 2 * times[late].sum() / tokens[late].sum()
    slope = np.clip(np.polyfit(tokens[late], times[late], 1)[0], 0, most)
    return np.asarray(slope * (tokens - tokens.mean()))


def _warmup(times: Array) -> int:
    """The number of first steps without which the mean has the least error (MSER; White 1997)."""
    backwards, counts = times[::-1] / times[-1] - 1, np.arange(1, len(times) + 1)
    variances = np.cumsum(backwards**2) / counts - (np.cumsum(backwards) / counts) ** 2
    most = max(0, min(len(times) - _FEWEST, int(_WARMUP_SHARE * len(times))))
    # Few steps may agree by chance, so they count as fewer still.
    errors = (variances + 1e-12) / np.maximum(counts - 2, 1) ** 2
    return int(np.argmin(errors[::-1][: most + 1]))


def _hiccup(times: Array) -> NDArray[np.bool_]:
    """Marks a lone stall: the slowest step and its neighbours, if far beyond all others."""
    if len(times) < 3 * _FEWEST:
        return np.zeros(len(times), dtype=bool)
    is_near = np.abs(np.arange(len(times)) - times.argmax()) <= 1
    others = times[~is_near]
    return np.asarray(is_near & (times > others.mean() + _HICCUP * others.std()))
