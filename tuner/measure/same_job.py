"""Whether two trials train the same job, from their fingerprints. docs/same-job.md has the method.

`own` is the trial in question, and `theirs` is the reference's. The floor is how far the
reference's gradient moves when its weights move by a rounding error.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from tuner.records import Batch, Fingerprint, Settings, Trial

BATCH, OPTIMIZER, SCHEDULE = "batch", "optimizer's settings", "schedule"
PARAMETERS, PRECISION, GRADIENT = "trained parameters", "precision", "gradient"
NEIGHBOURS, LOSS = "samples' independence", "loss"
EVERYTHING = "batch, optimizer and gradient"

_SURE = 4  # rounding errors: a gap this small needs no floor
_LEAST_GAP = 1e-4  # nor does this, as fp32 sums in another order
_FLOORS = 2.5  # the floor is one draw, and a sketch of it
_WEAK = 0.3  # a dropped layer moves a gradient about this far, so a wider tolerance proves little
_LOGGED_NORM = 0.05  # logs round the norm, and engines compute it in different types
_SIGMAS, _LEAST_SAMPLES = 4.5, 8  # for the tokens of other samples, whose lengths scatter
_PACKED = 0.02  # packed rows hold the same tokens in other numbers of samples
_UNEVEN_ROWS = 0.25  # where rows are not samples, as a graph's nodes are not
_PADDED_SHARDS = 1e-3
_IDLE_BY_CHANCE = 0.01  # on other samples, an expert may get no token


class Finding(NamedTuple):
    """One aspect of a job, beside the reference's."""

    aspect: str
    state: Literal["same", "differs", "in doubt", "not compared"]
    detail: str = ""  # a clause, unless it is the same


@dataclass(frozen=True)
class Pair:
    """Two trials, each of which has a fingerprint with settings."""

    own: Trial
    theirs: Trial
    floor: float | None = None

    def findings(self) -> list[Finding]:
        """All that can be said of them."""
        a, b = self._prints
        found = [self._batch(), _same_settings(OPTIMIZER, a.settings, b.settings)]
        found += [self._schedule(), self._parameters(), *self._precision()]
        return [*found, self._gradient()]

    @property
    def gap(self) -> float:
        """The distance between the gradients, as a share of the reference's norm.

        A trainer may clip or scale a gradient before the probe sees it. So where both report a
        norm, that gives the length, and the sketch the direction.
        """
        ours, wanted = (np.array(each.gradient) for each in self._prints)
        if not (ours.any() and wanted.any()):
            return float(ours.any() or wanted.any())
        norms = [_first_norm(trial) for trial in (self.own, self.theirs)]
        if norms[0] and norms[1]:
            ratio = norms[0] / norms[1] if abs(norms[0] / norms[1] - 1) > _LOGGED_NORM else 1
            ours *= ratio * np.linalg.norm(wanted) / np.linalg.norm(ours)
        return float(np.linalg.norm(ours - wanted) / np.linalg.norm(wanted))

    @property
    def _prints(self) -> tuple[Fingerprint, Fingerprint]:
        a, b = self.own.fingerprint, self.theirs.fingerprint
        assert a is not None
        assert b is not None
        return a, b

    @property
    def _has_same_samples(self) -> bool:
        a, b = (each.batch for each in self._prints)
        return bool(a and b and math.isclose(a.digest, b.digest, rel_tol=1e-9, abs_tol=1e-6))

    @property
    def _has_same_weights(self) -> bool:
        ours, wanted = (each.weights for each in self._prints)
        return bool(ours and wanted) and math.dist(ours, wanted) <= 1e-6 * math.hypot(*wanted)

    def _batch(self) -> Finding:
        (a, b), x, y = (each.batch for each in self._prints), self.own.layout, self.theirs.layout
        if not (a and b):
            return Finding(BATCH, "not compared", "no whole step was counted")
        if self._has_same_samples:
            return Finding(BATCH, "same", f"the same {_size(a)}")
        if x.pp > 1 or y.pp > 1:  # a stage may run its first micro-batch twice, or in chunks
            return Finding(BATCH, "not compared", "a pipeline's is known only from its log")
        scale = x.gbs / y.gbs  # the user may ask for several
        slack = _UNEVEN_ROWS * bool(b.samples % y.gbs)
        if math.isclose(a.samples, scale * b.samples, rel_tol=slack):
            scatter = _SIGMAS * math.sqrt(a.samples * (a.variance + b.variance))
            is_known = not (a.has_padding or b.has_padding or slack) and x.cp == y.cp
            is_known &= a.samples >= _LEAST_SAMPLES
            is_same = not is_known or abs(a.tokens - scale * b.tokens) <= scatter + 0.5
        else:
            is_same = math.isclose(a.tokens, scale * b.tokens, rel_tol=_PACKED)
        if is_same:
            return Finding(BATCH, "same", _size(a))
        return Finding(BATCH, "differs", f"a step takes {_size(a)}, and not {_size(b)}")

    def _schedule(self) -> Finding:
        a, b = self._prints
        if a.planned_steps != b.planned_steps or self.own.layout.gbs != self.theirs.layout.gbs:
            return Finding(SCHEDULE, "not compared", "the trials were set to other lengths")
        return _same_settings(SCHEDULE, a.schedule, b.schedule)

    def _parameters(self) -> Finding:
        ours, wanted = (dict(each.sums) for each in self._prints)
        x, y = self.own.layout, self.theirs.layout
        if not (ours.get("trained") and wanted.get("trained")):
            return Finding(PARAMETERS, "not compared", "the optimizer does not show them")
        idle, usual = (each["idle"] / each["trained"] for each in (ours, wanted))
        is_exact = self._has_same_weights and self._has_same_samples
        few = min(1e-4, 64 / wanted["trained"])  # a scalar's gradient may round to exactly 0
        if idle > usual + (few if is_exact else _IDLE_BY_CHANCE) and (is_exact or not usual):
            why = f"{idle:.1%} of the trained parameters get no gradient, and not {usual:.1%}"
            return Finding(PARAMETERS, "differs", why)
        if (x.mp, x.pp, x.ep) != (y.mp, y.pp, y.ep) and not self._has_same_weights:
            return Finding(PARAMETERS, "same", "by the share that gets a gradient")
        slack = 1e-9 if (x.zero, x.dp) == (y.zero, y.dp) else _PADDED_SHARDS
        off = [k for k in ours if k != "idle" and abs(ours[k] - wanted[k]) > slack * wanted[k]]
        if "trained" in off:
            why = f"it trains {ours['trained']:,.0f} parameters, and not {wanted['trained']:,.0f}"
            return Finding(PARAMETERS, "differs", why)
        if off:
            return Finding(PARAMETERS, "differs", "its parameters get other rates or decays")
        return Finding(PARAMETERS, "same", f"{ours['trained']:,.0f}")

    def _precision(self) -> Iterator[Finding]:
        ours, wanted = (-math.log2(each.rounding) for each in self._prints)
        if ours < wanted:
            why = f"it computes with {ours:.0f} significant bits, and not {wanted:.0f}"
            yield Finding(PRECISION, "differs", why)

    def _gradient(self) -> Finding:
        a, b = self._prints
        if not (a.gradient and b.gradient and any(b.gradient) and a.batch and b.batch):
            return Finding(GRADIENT, "not compared", "the probe saw none of a whole step")
        if not self._has_same_weights:
            return Finding(GRADIENT, "not compared", "the weights start or lie otherwise")
        if not self._has_same_samples:
            return Finding(GRADIENT, "not compared", "the first step draws other samples or noise")
        gap, tolerance = self.gap, max(_LEAST_GAP, _SURE * b.rounding)
        if gap > tolerance and self.floor is None:
            why = f"its gradient is {gap:.2g} off, and the job's own rounding is not yet measured"
            return Finding(GRADIENT, "in doubt", why)
        if gap > tolerance:
            tolerance = max(tolerance, _FLOORS * (self.floor or 0))
        apart = f"{gap:.2g} off, where rounding explains {tolerance:.2g}"
        if gap > tolerance:
            return Finding(GRADIENT, "differs", f"its gradient is {apart}")
        if tolerance > _WEAK:
            why = (
                f"rounding or the job's own noise moves it by {self.floor:.2g}, so it shows little"
            )
            return Finding(GRADIENT, "not compared", why)
        return Finding(GRADIENT, "same", f"all of one step's, {apart}")


def _same_settings(aspect: str, ours: Settings, wanted: Settings) -> Finding:
    """Compares the settings that both have."""
    for name, values in ours:
        others = dict(wanted).get(name, values)
        # An epoch's last, partial step may be dropped or kept.
        slack = 1 if name.startswith("steps in") else 0
        if len(values) != len(others) or not np.allclose(values, others, atol=slack):
            shown = [" and ".join(f"{x:g}" for x in each) for each in (values, others)]
            is_short = max(len(values), len(others)) <= 3 and "schedule" not in name
            change = f"is {shown[0]}, and not {shown[1]}" if is_short else "is another"
            return Finding(aspect, "differs", f"its {name} {change}")
    return Finding(aspect, "same")


def _size(batch: Batch) -> str:
    tokens = f" with {batch.tokens:,.0f} tokens" if batch.is_text and not batch.has_padding else ""
    return f"{batch.samples:,.0f} samples{tokens}"


def _first_norm(trial: Trial) -> float | None:
    steps = trial.result.steps if trial.result else ()
    return next((step.grad_norm for step in steps if step.is_applied), None)
