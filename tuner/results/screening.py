"""Which runs of the final count. Something else on the node, or on the network, can slow a run.

That never speeds one up, so a layout's speed is that of its fastest runs, once two agree.
Speeds are logarithms here, so each difference is a share.

The final runs the search's fastest layouts (the finalists) again, in turns. Drift is a steady
change in speed from one run to the next, whatever the layout.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from tuner.records import Measurement, Trial

_AGREEMENT = 0.05  # the least that two undisturbed runs may differ by
_SEARCH_AGREEMENT = 1.5  # times that, as the fastest in a search were partly lucky
_OUTVOTES_SEARCH = 3  # runs that all agree
_MORE_UNEVEN = 1.5  # times the search trial's error, which suggests a neighbour in them all


@dataclass(frozen=True)
class ScreenedRuns:
    """The runs of one finalist that count, and the doubt that its other runs leave."""

    counted: tuple[Trial, ...]
    log_speeds: tuple[float, ...]  # of those, each as at the middle of any steady drift
    doubt: float = 0  # how far its true speed may lie from theirs, as other runs disagree
    faster_by: float = 0  # a guess at that, where every counted run seems disturbed

    @property
    def log_speed(self) -> float:
        """The mean logarithm of the counted runs' tokens a second."""
        return statistics.fmean(self.log_speeds)


def screen(
    runs: Sequence[Sequence[Trial]], searched: Sequence[Trial], needed: int
) -> list[ScreenedRuns]:
    """Sets aside each finalist's disturbed runs, after correcting for any steady drift.

    For each finalist, `runs` has its complete runs in the final (at least one), and `searched` its
    search trial. If fewer than `needed` of its runs agree, that leaves a `doubt`.
    """
    order = sorted(trial.number for own in runs for trial in own)
    places = {number: place - (len(order) - 1) / 2 for place, number in enumerate(order)}
    points = [[(places[trial.number], log_speed(trial)) for trial in own] for own in runs]
    slope = _steady_drift(points)
    speeds = [[log - slope * place for place, log in own] for own in points]
    changes = sorted(abs(b - a) for own in speeds for a, b in pairwise(own))
    usual = changes[len(changes) // 4] if len(changes) > 3 else 0
    found = []
    for own, logs, trial in zip(runs, speeds, searched, strict=True):
        error = min(measured(run).error for run in own)
        tolerance = max(_AGREEMENT, 4 * error, min(6 * usual, 2 * _AGREEMENT))
        if own[0].conditions[0] is None:  # an older study's final stands as it was decided
            tolerance = math.inf
        found.append(_screened(own, logs, trial, tolerance, min(needed, len(own))))
    return found


def measured(trial: Trial) -> Measurement:
    """The measurement of a trial that is known to be complete."""
    assert trial.measurement is not None, "only complete trials are screened"
    return trial.measurement


def log_speed(trial: Trial) -> float:
    """The logarithm of a complete trial's sustained tokens a second."""
    return math.log(measured(trial).sustained_per_s)


def _steady_drift(points: Sequence[Sequence[tuple[float, float]]]) -> float:
    """The change in log speed from one run to the next; 0 unless one rate explains every repeat.

    `points` has, for each finalist, each run's (place in the running order, log speed).
    """
    steps = [(x2 - x1, y2 - y1) for own in points for (x1, y1), (x2, y2) in pairwise(own)]
    if len(steps) < 2:
        return 0
    slope = sum(dx * dy for dx, dy in steps) / sum(dx * dx for dx, _ in steps)
    is_steady = all(abs(dy - slope * dx) < _AGREEMENT / 2 for dx, dy in steps)
    return slope if is_steady else 0


def _screened(
    runs: Sequence[Trial], logs: Sequence[float], searched: Trial, tolerance: float, needed: int
) -> ScreenedRuns:
    """Keeps one finalist's runs within `tolerance` of its fastest, and works out the doubt.

    `logs` has the runs' log speeds, corrected for drift. There is doubt if the search trial
    `searched` was much faster, or if fewer than `needed` runs agree.
    """
    fastest, *slower = sorted(logs, reverse=True)
    quickest = runs[logs.index(fastest)]
    lag = _lag(quickest, searched)
    near = [place for place, log in enumerate(logs) if fastest - log <= tolerance]
    counted = tuple(runs[place] for place in near), tuple(logs[place] for place in near)
    if lag and lag > _SEARCH_AGREEMENT * max(tolerance, 4 * measured(searched).error):
        is_as_even = measured(quickest).error <= _MORE_UNEVEN * measured(searched).error
        if len(near) == len(runs) >= _OUTVOTES_SEARCH and is_as_even:
            return ScreenedRuns(*counted)
        return ScreenedRuns(*counted, lag, faster_by=lag if len(near) < len(runs) else 0)
    # The search trial can confirm the fastest run, where every repeat was disturbed.
    search_agrees = lag is not None and abs(lag) <= tolerance and len(runs) > needed
    if len(near) >= needed or search_agrees:
        return ScreenedRuns(*counted)
    return ScreenedRuns(*counted, fastest - slower[0])


def _lag(run: Trial, searched: Trial) -> float | None:
    """The logarithm of a run's step time over its search trial's; above 0 if it was slower.

    None if the search trial was extrapolated, or ran on other hosts or in another invocation.
    Medians are compared, as the longer run may have met stalls that the other did not.
    """
    if searched.conditions != run.conditions or measured(searched).source != "measured":
        return None
    return math.log(measured(run).step_s / measured(searched).step_s)
