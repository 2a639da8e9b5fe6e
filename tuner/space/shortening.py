"""Timing a step from two short ones.

Once the pipeline is full, each further micro-batch adds the same time and no memory. So a line
through two short steps gives the whole one.
"""

from tuner.space.layout import Layout

_LEAST_GAP = 3  # in micro-batches; a narrower one would multiply the noise
_LEAST_SAVING = 1.5


def short_counts(layout: Layout) -> tuple[int, int] | None:
    """The micro-batches of the two steps, or None if they would save too little."""
    few = layout.pp
    many = few + -(-_LEAST_GAP // few) * few  # whole rounds, as interleaving needs
    return (few, many) if layout.micro_batches > _LEAST_SAVING * (few + many) else None


def extrapolated_s(few: tuple[int, float], many: tuple[int, float], micro_batches: int) -> float:
    """Each short step is its micro-batches and its seconds."""
    (few_count, few_s), (count, step_s) = few, many
    each_s = (step_s - few_s) / (count - few_count)
    # Noise must not make a micro-batch free, nor the rest of the step negative.
    each_s = min(max(each_s, 0.1 * step_s / count), step_s / count)
    return step_s + each_s * (micro_batches - count)
