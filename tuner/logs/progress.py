"""Step times from a count of steps and a clock, as in a progress bar's `120/500 [04:10<`.

Most such clocks show whole seconds, so the time of a single step would be mostly rounding. Steps
are therefore averaged over windows that are long enough for the clock.
"""

import statistics
from array import array
from collections.abc import Iterator
from typing import NamedTuple

from tuner.logs.readings import Step

_WINDOW_TICKS = 50  # rounding is then at most 2% of a window
_FEW_TICKS = 20  # in a span, below which a steady printed rate may know better
_FEWEST_TICKS = 5  # in a span that is timed by the clock alone
_PAUSE = 2  # times the pace of the other steps: a checkpoint, an evaluation or a compilation
_STEADY = 1.05  # the most that a printed rate may change and still stand in for the clock
_PLAUSIBLE = 1.25  # the most that the mean since the start may differ from the printed rate


class _Point(NamedTuple):
    steps: int
    elapsed_s: float
    printed_s: float  # a step's seconds by the rate that was printed with it


class Progress:
    """Collects the points of one counter, through epochs and restarts, and gives its step times."""

    def __init__(self) -> None:
        self._tick_s = 0.0
        self._first: _Point | None = None  # where the first interval begins
        self._last = self._latest = _Point(0, 0, 0)  # `_latest` leaves out a counter at its start
        self._steps, self._seconds = array("q"), array("d")  # of each interval between two points

    def add(self, steps: int, elapsed_s: float, printed_s: float | None, tick_s: float = 1) -> None:
        """Takes the count and the clock, with any printed seconds a step and the clock's unit."""
        last = self._last
        has_restarted = steps < last.steps / 2 or elapsed_s < last.elapsed_s * 0.9
        if not has_restarted and (steps <= last.steps or elapsed_s <= last.elapsed_s):
            return  # it was drawn again, or by a rank that lags
        self._last = _Point(steps, elapsed_s, printed_s or elapsed_s / max(steps, 1))
        if steps and elapsed_s:
            self._latest, self._tick_s = self._last, max(self._tick_s, tick_s)
        # The way from the start holds the warm-up, and in a resumed run the steps of earlier ones.
        if last.steps and last.elapsed_s and not has_restarted:
            self._first = self._first or last
            self._steps.append(steps - last.steps)
            self._seconds.append(elapsed_s - last.elapsed_s)

    @property
    def ticks(self) -> float:
        """The time between the points, in units of the clock. More gives finer step times."""
        return sum(self._seconds) / self._tick_s if self._seconds else 0

    def steps(self) -> list[Step]:
        """Returns a step for each window, or none if the points are too few or too close."""
        if self._first is None:
            return []
        number, found = self._first.steps, []
        for steps, seconds in self._windows():
            number += steps
            if step_s := self._step_s(steps, seconds, self._first.printed_s):
                found.append(Step(number, step_s))
        is_from_start = found and self._first.steps == 1
        return [Step(1, self._first.elapsed_s), *found] if is_from_start else found

    def mean_since_start(self) -> list[Step]:
        """Returns one step, the latest point's clock over its count, unless its rate disagrees.

        They disagree if the run was resumed, or if much of its time went into warming up.
        """
        steps, elapsed_s, printed_s = self._latest
        step_s = self._step_s(steps, elapsed_s, printed_s) if steps else None
        return [Step(steps, step_s)] if step_s and _agree(step_s, printed_s, _PLAUSIBLE) else []

    def _step_s(self, steps: int, seconds: float, earlier_printed_s: float) -> float | None:
        """Returns the seconds a step. In a short span, a steady rate gives the clock's fraction."""
        printed_s = self._latest.printed_s
        if (
            seconds < _FEW_TICKS * self._tick_s
            and abs(printed_s * steps - seconds) <= self._tick_s
            and _agree(printed_s, earlier_printed_s, _STEADY)
        ):
            return printed_s
        return seconds / steps if seconds >= _FEWEST_TICKS * self._tick_s else None

    def _windows(self) -> Iterator[tuple[int, float]]:
        """Yields each window's steps and seconds. The last one takes in what is left over."""
        least_s = _WINDOW_TICKS * self._tick_s
        held_steps, held_s, steps, seconds = 0, 0.0, 0, 0.0
        for more_steps, more_s in self._intervals():
            steps, seconds = steps + more_steps, seconds + more_s
            if seconds >= least_s:
                if held_steps:
                    yield held_steps, held_s
                held_steps, held_s, steps, seconds = steps, seconds, 0, 0.0
        yield held_steps + steps, held_s + seconds

    def _intervals(self) -> Iterator[tuple[int, float]]:
        """Yields the intervals, but for pauses that would be averaged into a window."""
        all_steps, all_s = sum(self._steps), sum(self._seconds)
        is_averaged = statistics.median_low(self._seconds) < _WINDOW_TICKS * self._tick_s
        for steps, seconds in zip(self._steps, self._seconds, strict=True):
            others_s = (all_s - seconds + self._tick_s) / max(all_steps - steps, 1)
            is_pause = steps < all_steps and seconds > _PAUSE * others_s * steps + self._tick_s
            if not (is_averaged and is_pause):
                yield steps, seconds


def _agree(one: float, other: float, ratio: float) -> bool:
    return one <= other * ratio and other <= one * ratio
