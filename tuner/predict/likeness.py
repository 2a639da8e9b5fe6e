"""How alike two layouts are, for all that the formulas leave out."""

import numpy as np

from tuner.knobs.layout import CORE, MP, PP, RECOMPUTE
from tuner.predict.arrays import Array
from tuner.predict.forecast import Forecast

_FIRST_SPLIT = {MP: 0.6, PP: 0.8}  # the distance from a size of 1 to 2, beyond that of doubling
_FULL_RECOMPUTE = 0.8  # its distance from none
_OWN_VALUE = 0.6 / np.sqrt(2)  # two values of an own knob differ in two features


def features(forecast: Forecast) -> Array:
    """The kernel's inputs, a row for each layout. A distance of 1 leaves two layouts 60% alike."""
    x, rows = forecast.knobs, list(_OWN_VALUE * forecast.own_values)
    for knob in CORE:
        if knob is RECOMPUTE:
            rows += [knob.distance * x.selective, _FULL_RECOMPUTE * x.full]
        else:
            values = getattr(x, knob.name)
            rows.append(knob.distance * (values if knob.values else np.log2(values)))
    rows += [distance * (getattr(x, knob.name) > 1) for knob, distance in _FIRST_SPLIT.items()]
    return np.array(rows).T


def likeness(a: Array, b: Array) -> Array:
    """From 0 to 1, for each row of `a` with each of `b`."""
    exponent = a @ b.T
    exponent -= (a * a).sum(axis=1)[:, None] / 2
    exponent -= (b * b).sum(axis=1) / 2
    return np.exp(exponent, out=exponent)
