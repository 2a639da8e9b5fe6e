"""Timing a step from two short ones.

Once the pipeline is full, each further micro-batch adds the same time and no memory. So a line
through two short steps gives the whole one.
"""

from dataclasses import dataclass

from tuner.knobs.layout import Layout

_LEAST_GAP = 3  # in micro-batches; a narrower one would multiply the noise
_LEAST_SAVING = 1.5  # a whole step's micro-batches over a pair's


def short_counts(layout: Layout) -> tuple[int, int] | None:
    """The micro-batch counts of the two short steps, or None if they would save too little time."""
    few = layout.pp
    many = few + -(-_LEAST_GAP // few) * few  # whole rounds, as interleaving needs
    return (few, many) if layout.micro_batches > _LEAST_SAVING * (few + many) else None


def extrapolated_s(few: tuple[int, float], many: tuple[int, float], micro_batches: int) -> float:
    """A whole step's seconds, extrapolated from two short steps of (micro-batches, seconds)."""
    (few_count, few_s), (count, step_s) = few, many
    each_s = (step_s - few_s) / (count - few_count)
    # Noise must not make a micro-batch free, nor the rest of the step negative.
    each_s = min(max(each_s, 0.1 * step_s / count), step_s / count)
    return step_s + each_s * (micro_batches - count)


@dataclass
class ShortStepPairs:
    """Pairs up short steps as they arrive, and extrapolates a whole step's time from each pair."""

    _waiting: tuple[int, float] | None = None

    def whole_s(self, count: int | None, step_s: float, micro_batches: int) -> list[float]:
        """Takes a step of `count` micro-batches, and returns a whole step's seconds in a list.

        The list is empty while a short step waits for the other one of its pair.
        """
        if count is None or count == micro_batches:
            return [step_s]
        first, self._waiting = self._waiting, (count, step_s)
        if first is None or first[0] == count:
            return []
        (few, many), self._waiting = sorted([first, (count, step_s)]), None
        return [extrapolated_s(few, many, micro_batches)]
