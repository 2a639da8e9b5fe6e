"""How alike two layouts are, for all that the formulas leave out."""

import numpy as np

from tuner.predict.arrays import Array
from tuner.predict.forecast import Forecast


def features(forecast: Forecast) -> Array:
    """A row for each layout. A distance of 1 leaves two layouts 60% alike."""
    x = forecast.knobs
    return np.array(
        [
            0.6 * np.log2(x.mp),
            0.6 * (x.mp > 1),
            0.3 * np.log2(x.pp),
            0.8 * (x.pp > 1),
            0.6 * np.log2(x.cp),
            0.6 * np.log2(x.ep),
            0.5 * np.log2(x.mbs),
            0.6 * np.log2(x.interleave),
            0.5 * np.log2(x.gbs),
            0.2 * np.log2(x.recompute_layers),
            0.6 * x.zero,
            0.6 * x.selective,
            0.8 * x.full,
            0.4 * x.scatter_gather,
            0.6 * x.sequence_parallel,
            0.3 * x.partition_activations,
        ]
    ).T


def likeness(a: Array, b: Array) -> Array:
    """From 0 to 1, for each row of `a` with each of `b`."""
    exponent = a @ b.T
    exponent -= (a * a).sum(axis=1)[:, None] / 2
    exponent -= (b * b).sum(axis=1) / 2
    return np.exp(exponent, out=exponent)
