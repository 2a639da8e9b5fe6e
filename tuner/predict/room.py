"""The chance that a layout runs, after trials.

The logarithm of what a layout needs is the forecast's plus a few corrections, one for each kind
of memory. A measured peak observes them directly. Fitting or not is a probit observation, taken
in by matching moments (Minka 2001, "Expectation Propagation", assumed-density filtering).
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from tuner.predict.arrays import Array
from tuner.predict.evidence import Evidence
from tuner.predict.forecast import Forecast
from tuner.predict.likeness import features, likeness

# In the order of `_shares`: slack and context, state, activations, logits, buffers.
_SPREADS = np.array([0.05, 0.08, 0.2, 0.4, 0.5])
_OWN_ERROR = 0.04  # what a layout shares with no other
_CRASH_RATE = 0.05  # of layouts that fit
_CRASH_RATE_WEIGHT = 1.5  # in trials
_FALSE_OOM = 0.01  # someone else's process on the device, say


@dataclass(frozen=True)
class RoomBelief:
    mean: Array
    covariance: Array
    seen: Array  # the features of each trial that may have fitted
    fitted: Array  # the chance that it did
    crashed: Array  # the chance that it did, and failed all the same

    @classmethod
    def after(cls, evidence: Evidence) -> "RoomBelief":
        forecast = evidence.forecast
        mean, covariance = np.zeros_like(_SPREADS), np.diag(_SPREADS**2)
        shares, margins = _shares(forecast), _margins(forecast)
        for n in np.flatnonzero(evidence.peak_mib > 0):
            row = np.append(0, shares[n, 1:])
            reach = covariance @ row
            variance = row @ reach + _OWN_ERROR**2 + forecast.peak_error[n] ** 2
            gap = np.log(evidence.peak_mib[n] / forecast.tensors.total[n]) - row @ mean
            mean = mean + reach * gap / variance
            covariance = covariance - np.outer(reach, reach) / variance

        # How likely each outcome is if the layout fits, and if it does not.
        kinds = [evidence.ran, evidence.ran_out, evidence.may_have_run_out]
        if_fits = np.select(kinds, [1, _FALSE_OOM, _CRASH_RATE], 1)
        if_not = np.select(kinds, [1e-6, 1, 1], 1)
        fitted = np.ones_like(margins)
        # Failures go last, so that they are judged by all that ran.
        for n in np.argsort(~evidence.ran, kind="stable"):
            reach = covariance @ shares[n]
            spread = np.sqrt(shares[n] @ reach + _OWN_ERROR**2)
            z = (margins[n] - shares[n] @ mean) / spread
            chance = if_not[n] + (if_fits[n] - if_not[n]) * ndtr(z)
            fitted[n] = if_fits[n] * ndtr(z) / chance
            pull = (if_fits[n] - if_not[n]) * np.exp(-z * z / 2) / np.sqrt(2 * np.pi) / chance
            mean = mean - reach * pull / spread
            narrowing = max(0, pull * (pull + z))
            covariance = covariance - np.outer(reach, reach) * narrowing / spread**2
        return cls(mean, covariance, features(forecast), fitted, fitted * ~evidence.ran)

    def chance_to_fit(self, forecast: Forecast, headroom: float = 0) -> Array:
        shares = _shares(forecast)
        spread = np.sqrt(((shares @ self.covariance) * shares).sum(axis=1) + _OWN_ERROR**2)
        margins = _margins(forecast) + np.log1p(-headroom)
        chance: Array = ndtr((margins - shares @ self.mean) / spread)
        return chance

    def chance_to_crash(self, forecast: Forecast) -> Array:
        """The rate among its neighbours, of those that fit."""
        alike = likeness(features(forecast), self.seen)
        crashes = _CRASH_RATE_WEIGHT * _CRASH_RATE + alike @ self.crashed
        return crashes / (_CRASH_RATE_WEIGHT + alike @ self.fitted)


def _shares(forecast: Forecast) -> Array:
    held = forecast.tensors
    shares: Array = np.array([held.total, held.state, held.activations, held.logits, held.buffers])
    return (shares / held.total).T


def _margins(forecast: Forecast) -> Array:
    return np.minimum(np.log(forecast.limit_mib / forecast.needed_mib), 10)
