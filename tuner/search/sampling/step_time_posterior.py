"""Step time after trials: the physical constants refitted, and a Gaussian process on the rest.

All is in logarithms. The model is linearised about the fitted constants, which turns their
uncertainty into one more term of the kernel (Rasmussen and Williams 2006, "Gaussian Processes for
Machine Learning", section 2.7).

`shifts` move the constants, in prior standard deviations. The misfit is the standard deviation of
what the time model's formulas miss. An own knob is one that the cost models do not know.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tuner.cost.arrays import Array
from tuner.cost.forecast import Forecast
from tuner.cost.timing import SPREADS, timing
from tuner.search.sampling.observations import Observations, features, kernel

# The priors here are assumed. `scripts/bench search` shows what they are worth.
_SPREADS = np.array([*SPREADS.values()])
_LEVEL = 0.1  # how far all layouts together may be off
_DOUBTED_LEVEL, _DOUBTED_SLOPES = 2, 4  # what each grows by, for each unit of a forecast's `doubt`
_OWN_SHARE = 0.3  # of the misfit, what a structure shares with no other
_RUN_SHARE = 0.002  # what a layout shares not even with its neighbours
# How badly the formulas may fit this cluster, and the chance of each before any trial.
_MISFITS = np.array([0.02, 0.04, 0.08, 0.16, 0.32, 0.64])
_MISFIT_CHANCES = np.array([0.03, 0.3, 0.45, 0.15, 0.05, 0.02])
# The chances that a time is far too slow or too fast, and the scale of that as a logarithm.
_SLOW_OUTLIER, _FAST_OUTLIER, _OUTLIER_SIZE = 0.05, 0.005, 1.0
_ROUNDS, _DAMPING = 6, 0.8  # of the Gauss-Newton fit
_SLOPE_STEP = 0.5  # in standard deviations: wide enough to feel a cost that is just hidden
_HINT_WEIGHT, _HINT_SD = 0.5, 0.5  # how much of a hint is true, before any trial
_BLOCK = 1024  # layouts at a time, which keeps the arrays in the cache

# What rehearsals suggest adding to each layout's log step time. Trials fit its weight.
Hint = Callable[[Forecast], Array]


class Normal(NamedTuple):
    """Independent normal distributions, one for each layout. `spread` is the standard deviation."""

    mean: Array
    spread: Array


@dataclass(frozen=True)
class StepTimePosterior:
    """The distribution of every layout's log step time, given the trials that ran."""

    shifts: Array  # of the constants' logarithms, in prior standard deviations
    misfit: float  # the standard deviation of what the formulas miss
    seen: "_Points"
    noise: Array  # a variance for each point seen
    weights: Array  # the Gaussian process's weights, K^-1 y
    hint: Hint | None = None

    @classmethod
    def after(cls, observations: Observations, hint: Hint | None = None) -> "StepTimePosterior":
        """Refits the constants and the Gaussian process to the measured step times."""
        ran = observations.take(observations.ran)
        measured, own_noise = np.log(ran.step_s), ran.step_error**2
        shifts, outlier_noise = np.zeros_like(_SPREADS), np.zeros_like(measured)
        for round_ in range(_ROUNDS):
            seen, noise = _Points.of(ran.forecast, shifts, hint), own_noise + outlier_noise
            residuals = measured - seen.modelled
            misfit = _likely_misfit(seen, noise, residuals)
            precision = np.linalg.inv(seen.own_covariance(misfit, noise))
            weights = precision @ residuals
            if round_ < _ROUNDS - 1:
                outlier_noise = _outlier_variances(weights, np.diag(precision), outlier_noise)
                shifts = shifts + np.clip(seen.slopes.T @ weights - shifts, -1, 1) * _DAMPING
        return cls(shifts, misfit, seen, noise, weights, hint)

    @property
    def scales(self) -> dict[str, float]:
        """What each kind of work costs on this cluster, as a factor on the calibration."""
        return dict(zip(SPREADS, np.exp(self.shifts * _SPREADS), strict=True))

    def log_step_s(self, forecast: Forecast, awaited: Forecast | None = None) -> Normal:
        """Predicts the logarithm of each layout's step time in seconds.

        `awaited` are running trials. They lower the spread as if they had been measured exactly.
        """
        known, noise, count = self.seen, self.noise, len(self.noise)
        if awaited is not None and len(awaited):
            more = _Points.of(awaited, self.shifts, self.hint)
            known = _Points(*map(np.concatenate, zip(known, more, strict=True)))
            noise = np.append(noise, np.zeros(len(awaited)))
        whiten = np.linalg.inv(np.linalg.cholesky(known.own_covariance(self.misfit, noise)))
        means, variances = [], []
        for start in range(0, len(forecast) or 1, _BLOCK):
            block = forecast.take(slice(start, start + _BLOCK))
            points = _Points.of(block, self.shifts, self.hint)
            shared = points.covariance(known, self.misfit)
            means.append(points.modelled + shared[:, :count] @ self.weights)
            variances.append(points.variance(self.misfit) - ((shared @ whiten.T) ** 2).sum(axis=1))
        return Normal(np.concatenate(means), np.sqrt(np.concatenate(variances)))

    def log_step_s_of_seen(self) -> Array:
        """The posterior mean log step time of each trial that ran, without its noise."""
        covariance = self.seen.own_covariance(self.misfit, np.zeros_like(self.noise))
        return self.seen.modelled + covariance @ self.weights


class _Points(NamedTuple):
    """Layouts as inputs of the Gaussian process, with the time model linearised at each."""

    modelled: Array  # the linearised model's log step time, with no shift
    slopes: Array  # a row for each point, by each shift
    features: Array
    effects: Array  # a row for each point: its level, and each value of an own knob
    structure: Array

    @classmethod
    def of(cls, forecast: Forecast, shifts: Array, hint: Hint | None) -> "_Points":
        """Evaluates the time model and its slopes, with the constants moved by `shifts`."""
        scales = forecast.scales * np.exp(shifts * _SPREADS)[:, None]
        # The first row of each scale is as it stands, and each later row has one scale raised.
        raised = np.exp(_SLOPE_STEP * _SPREADS[:, None] * np.eye(len(shifts), len(shifts) + 1, 1))
        step_s = timing(forecast.knobs, forecast.work, raised[..., None] * scales[:, None]).total
        logs = np.log(step_s)
        slopes = (logs[1:] - logs[0]).T / _SLOPE_STEP
        # The doubt adds effects that are not linearised again, as the constants' are.
        doubt = forecast.doubt[:, None]
        effects = np.hstack(
            [_LEVEL + _DOUBTED_LEVEL * doubt, _DOUBTED_SLOPES * doubt * slopes, forecast.own.time.T]
        )
        if hint:
            hinted = hint(forecast)
            logs[0] += _HINT_WEIGHT * hinted
            effects = np.hstack([effects, _HINT_SD * hinted[:, None]])
        modelled = logs[0] - slopes @ shifts
        return cls(modelled, slopes, features(forecast), effects, forecast.own.structure)

    def covariance(self, other: "_Points", misfit: float) -> Array:
        """The prior covariance of each of these points with each of `other`."""
        similarity = kernel(self.features, other.features)
        shared = self.slopes @ other.slopes.T + self.effects @ other.effects.T
        similarity += _OWN_SHARE**2 * (self.structure[:, None] == other.structure)
        return shared + misfit**2 * similarity

    def own_covariance(self, misfit: float, noise: Array) -> Array:
        """The covariance among these points, with noise added."""
        own: Array = np.diag(noise + _RUN_SHARE**2)
        return self.covariance(self, misfit) + own

    def variance(self, misfit: float) -> Array:
        """The prior variance of each point, without measurement noise."""
        shared = (self.slopes**2).sum(axis=1) + (self.effects**2).sum(axis=1)
        variance: Array = shared + _RUN_SHARE**2 + misfit**2 * (1 + _OWN_SHARE**2)
        return variance


def _likely_misfit(seen: _Points, noise: Array, residuals: Array) -> float:
    """The geometric mean of `_MISFITS`, weighted by each one's posterior probability.

    `residuals` are the measured less the modelled log step times, and `noise` their variances.
    """
    covariances = np.array([seen.own_covariance(misfit, noise) for misfit in _MISFITS])
    distances = np.linalg.solve(covariances, residuals[None, :, None])[..., 0] @ residuals
    scores = np.log(_MISFIT_CHANCES) - (distances + np.linalg.slogdet(covariances).logabsdet) / 2
    return float(np.exp(np.average(np.log(_MISFITS), weights=np.exp(scores - scores.max()))))


def _outlier_variances(weights: Array, precisions: Array, outlier_noise: Array) -> Array:
    """The extra noise variance that discounts each time which the others make unbelievable.

    It uses the leave-one-out residuals of Rasmussen and Williams, section 5.4.2. `weights` are K^-1
    y, `precisions` the diagonal of K^-1, and `outlier_noise` the last result, which K includes.
    """
    surprise, variance = weights / precisions, 1 / precisions - outlier_noise
    usual = np.exp(-(surprise**2) / variance / 2) / np.sqrt(variance)
    odd = np.where(surprise > 0, _SLOW_OUTLIER, _FAST_OUTLIER) * 2 / _OUTLIER_SIZE
    discounted: Array = (odd / (odd + usual) * surprise) ** 2
    return discounted
