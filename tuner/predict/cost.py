"""What a trial costs."""

from collections.abc import Sequence

import numpy as np

from tuner.knobs.layout import Layout
from tuner.predict.arrays import Array
from tuner.space.shortening import short_counts
from tuner.spec.profile import DeviceKind
from tuner.spec.schema import TrialLimits

START_S: dict[DeviceKind, float] = {"cuda": 60, "cpu": 1}  # to join the ranks and build the model


def whole_steps(layouts: Sequence[Layout], limits: TrialLimits) -> Array:
    """The length of each one's search trial, in steps of the full batch."""

    def length(layout: Layout) -> float:
        counts = short_counts(layout) if limits.shorten else None
        if counts is None:
            return limits.warmup_steps + limits.steps
        bubble = (layout.pp - 1) / layout.interleave
        pair = (sum(counts) + 2 * bubble) / (layout.micro_batches + bubble)
        return pair * (limits.warmup_steps / 2 + limits.steps)

    return np.array([length(layout) for layout in layouts], dtype=np.float64)
