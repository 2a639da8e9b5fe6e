"""The chance that a layout runs, after trials.

The logarithm of what a layout needs is the forecast's plus a few corrections, one for each kind
of memory. A measured peak observes them directly. Fitting or not is a probit observation, taken
in by matching moments (Minka 2001, "Expectation Propagation", assumed-density filtering).
So is reserved memory: a run needed no more than it reserved, though it may have needed less.

Slack is what the allocator needs beyond the tensors, mostly from fragmentation. A crash is a
failure of a layout that fits. An own knob is one that the cost models do not know.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from tuner.cost.arrays import Array
from tuner.cost.forecast import Forecast
from tuner.search.sampling.observations import Observations, features, kernel
from tuner.search.sampling.rehearsed import Rehearsed

# The priors here are assumed. `scripts/bench search` shows what they are worth.
# Standard deviations in `_shares`' order: slack and context, state, activations, logits, buffers.
_PRIOR_SDS = np.array([0.05, 0.08, 0.2, 0.4, 0.5])
_DOUBTED = np.array([1, 1, 1.5, 1.5, 0.5])  # what they grow by, for each unit of `doubt`
_OWN_PART_SDS = (0.6, 0.1)  # what a value of the user's knob may do to state, and to activations
_OWN_ERROR = 0.04  # the error that a layout shares with no other
_SLACK_ERROR = 0.03  # of one layout's slack, against the others'
_FALSE_BOUND = 1e-4  # a reserved peak that was read too early, say
_CRASH_RATE = 0.05  # of layouts that fit
_CRASH_RATE_WEIGHT = 1.5  # in trials
_FALSE_FIT = 1e-6  # a run that ended well although it did not fit
_SURE_MARGIN = 10  # as a logarithm; it stands for no limit
_FALSE_OOM = 0.01  # someone else's process on the device, say


@dataclass(frozen=True)
class MemoryPosterior:
    """A Gaussian over the corrections to the memory forecast, and the crashes seen so far."""

    mean: Array
    covariance: Array
    seen: Array  # the features of each trial that may have fitted
    fitted: Array  # the chance that it did
    crashed: Array  # the chance that it did, and failed all the same

    @classmethod
    def after(
        cls, observations: Observations, doubt: float = 0, rehearsed: Rehearsed | None = None
    ) -> "MemoryPosterior":
        """Updates the prior with the peaks, reserved memory and outcomes of trials and rehearsals.

        A rehearsal that ran is no proof of a fit, as it lacks NCCL's buffers. Only its peak counts.
        """
        trials = slice(len(observations.forecast))
        if rehearsed:
            observations = Observations.joined([observations, rehearsed.memory])
        forecast = observations.forecast
        shares, margins = _shares(forecast), _margins(forecast)
        sds = np.append(_PRIOR_SDS + doubt * _DOUBTED, np.ones(shares.shape[1] - len(_PRIOR_SDS)))
        mean, covariance = np.zeros_like(sds), np.diag(sds**2)
        for n in np.flatnonzero(observations.peak_mib > 0):
            row = np.append(0, shares[n, 1:])
            cross_cov = covariance @ row
            variance = row @ cross_cov + _OWN_ERROR**2 + forecast.peak_error[n] ** 2
            residual = np.log(observations.peak_mib[n] / forecast.tensors.total[n]) - row @ mean
            mean = mean + cross_cov * residual / variance
            covariance = covariance - np.outer(cross_cov, cross_cov) / variance

        for n in np.flatnonzero(observations.reserved_mib > 0):
            reserved_mib, peak_mib = observations.reserved_mib[n], observations.peak_mib[n]
            if reserved_mib > peak_mib > 0:  # their ratio bounds the slack, on whichever rank
                row, error = np.eye(len(sds))[0], _SLACK_ERROR
                reserved_mib *= forecast.tensors.total[n] / peak_mib
            elif np.isnan(peak_mib):
                row, error = shares[n], np.hypot(_OWN_ERROR, forecast.peak_error[n])
            else:  # one figure given twice, as on CPU
                continue
            margin = np.log(reserved_mib / forecast.needed_mib[n])
            mean, covariance, _ = _after_bound(
                mean, covariance, row, margin, error, 1, _FALSE_BOUND
            )

        # How likely each outcome is if the layout fits, and if it does not.
        kinds = [observations.ran, observations.ran_out, observations.may_have_run_out]
        if_fits = np.select(kinds, [1, _FALSE_OOM, _CRASH_RATE], 1)
        if_not = np.select(kinds, [_FALSE_FIT, 1, 1], 1)
        fitted = np.ones_like(margins)
        # Failures go last, so that they are judged by all that ran.
        for n in np.argsort(~observations.ran, kind="stable"):
            mean, covariance, fitted[n] = _after_bound(
                mean, covariance, shares[n], margins[n], _OWN_ERROR, if_fits[n], if_not[n]
            )
        crashed = fitted * ~observations.ran
        return cls(mean, covariance, features(forecast)[trials], fitted[trials], crashed[trials])

    def expected_mib(self, forecast: Forecast) -> tuple[Array, Array]:
        """Each layout's corrected peak, and what it needs with the allocator's slack."""
        factor = np.exp(_shares(forecast)[:, 1:] @ self.mean[1:])
        peak_mib = factor * forecast.tensors.total
        return peak_mib, np.maximum(peak_mib, factor * forecast.needed_mib * np.exp(self.mean[0]))

    def chance_of_rehearsed(self, rehearsed: Rehearsed, headroom: float = 0) -> Array:
        """`chance_to_fit` for layouts whose own peak is known, so that only slack is in doubt."""
        forecast, peak_mib = rehearsed.forecast, rehearsed.memory.peak_mib
        margins = _margins(forecast) + np.log1p(-headroom) - self.mean[0]
        margins -= np.log(peak_mib / forecast.tensors.total)
        spread = np.sqrt(self.covariance[0, 0] + _SLACK_ERROR**2)
        chance = np.nan_to_num(ndtr(margins / spread))  # none, if it ran out of memory
        return np.where(rehearsed.is_trusted, chance, self.chance_to_fit(forecast, headroom))

    def chance_to_fit(self, forecast: Forecast, headroom: float = 0) -> Array:
        """The chance that each layout fits, with the share `headroom` of its limit to spare."""
        shares = _shares(forecast)
        spread = np.sqrt(((shares @ self.covariance) * shares).sum(axis=1) + _OWN_ERROR**2)
        margins = _margins(forecast) + np.log1p(-headroom)
        chance: Array = ndtr((margins - shares @ self.mean) / spread)
        return chance

    def chance_to_crash(self, forecast: Forecast) -> Array:
        """The chance that each layout fails although it fits: the rate among similar trials."""
        similarity = kernel(features(forecast), self.seen)
        crashes = _CRASH_RATE_WEIGHT * _CRASH_RATE + similarity @ self.crashed
        return crashes / (_CRASH_RATE_WEIGHT + similarity @ self.fitted)


def _after_bound(
    mean: Array,
    covariance: Array,
    row: Array,
    margin: float,
    error: float,
    if_within: float,
    if_not: float,
) -> tuple[Array, Array, float]:
    """Updates the Gaussian with evidence on whether `row @ corrections` is within `margin`.

    `error` is the standard deviation of the noise on that sum. `if_within` and `if_not` are the
    likelihoods of what was seen, in either case. Returns the new mean and covariance, and the
    chance that it was within.
    """
    cross_cov = covariance @ row
    spread = np.sqrt(row @ cross_cov + error**2)
    z = (margin - row @ mean) / spread
    chance = if_not + (if_within - if_not) * ndtr(z)
    slope = (if_within - if_not) * np.exp(-z * z / 2) / np.sqrt(2 * np.pi) / chance
    narrowing = max(0, slope * (slope + z))
    narrowed = covariance - np.outer(cross_cov, cross_cov) * narrowing / spread**2
    return mean - cross_cov * slope / spread, narrowed, float(if_within * ndtr(z) / chance)


def _shares(forecast: Forecast) -> Array:
    """The weight of each correction in a layout's log memory, with a row for each layout."""
    held = forecast.tensors
    shares: Array = np.array([held.total, held.state, held.activations, held.logits, held.buffers])
    shares /= held.total
    parts = [shares[n] * sd * forecast.own.unmodelled for n, sd in enumerate(_OWN_PART_SDS, 1)]
    return np.concatenate([shares, forecast.own.memory, *parts]).T


def _margins(forecast: Forecast) -> Array:
    """The logarithm of each layout's limit over its predicted need. It fits if that is positive."""
    return np.minimum(np.log(forecast.limit_mib / forecast.needed_mib), _SURE_MARGIN)
