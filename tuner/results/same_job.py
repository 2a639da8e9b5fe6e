"""Which of a study's layouts train the same job, and which knobs are held because they do not.

The reference is the baseline, the user's own layout, or else the layout that stands in for it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tuner.knobs.knob import Value
from tuner.knobs.layout import Layout
from tuner.knobs.levers import BF16
from tuner.knobs.switches import SWITCHES
from tuner.measure.same_job import (
    BATCH,
    EVERYTHING,
    GRADIENT,
    LOSS,
    NEIGHBOURS,
    PRECISION,
    Finding,
    Pair,
)
from tuner.records import Checks, Fingerprint, Trial
from tuner.results.loss_check import LossCheck
from tuner.spec.units import counted

_MOST_FLOOR_RUNS = 2
_NO_STEP = "the probe could not follow a step"


class Hold(NamedTuple):
    """A knob that is known to change the job."""

    knob: str
    values: frozenset[Value]  # that it may not take; empty if it must keep the reference's
    why: str


@dataclass(frozen=True)
class SameJob:
    """Compares each layout with the reference. All layouts are in their effective form."""

    trials: Sequence[Trial]
    baseline: Layout | None
    losses: LossCheck
    allow: Sequence[str] = ()  # the knobs that may change the job

    @cached_property
    def reference(self) -> Layout | None:
        """The baseline, if it was measured. Else the slowest of those with the stated batch."""
        if self.baseline in self._runs or not self._runs:
            return self.baseline if self.baseline in self._runs else self.losses.reference

        def merit(layout: Layout) -> tuple[bool, bool, bool, float]:
            trial = self._runs[layout][0]
            batch, timed = _print(trial).batch, trial.measurement
            is_stated = batch is not None and batch.samples == layout.gbs
            is_sound = layout not in self.losses.faults
            return is_stated, bool(batch), is_sound, timed.sustained_s if timed else 0

        return max(self._runs, key=merit)

    def findings(self, layout: Layout) -> list[Finding]:
        """What is known of a layout that has run, aspect by aspect."""
        return self._findings.get(layout) or self._findings.setdefault(layout, self._find(layout))

    def fault(self, layout: Layout, state: str = "differs") -> str | None:
        """How a layout that has run trains another job, unless the user has allowed the cause."""
        found = (x for x in self.findings(layout) if x.state == state)
        return next((x.detail for x in found if not self._is_allowed(layout, x)), None)

    def doubt(self, layout: Layout) -> str | None:
        """Why a layout cannot win until the reference has run again, if that is so."""
        return self.fault(layout, "in doubt")

    def _is_allowed(self, layout: Layout, finding: Finding) -> bool:
        """A lossy switch that the spec has asked for is meant to round otherwise."""
        changed = self._changes(layout).keys()
        is_lossy = any(k.is_lossy and not k.cures for k in SWITCHES if k.name in changed)
        if layout[BF16] and BF16.name not in self.allow:
            return False
        is_of_rounding = finding.aspect in (GRADIENT, PRECISION)
        return not changed.isdisjoint(self.allow) or (is_lossy and is_of_rounding)

    @cached_property
    def holds(self) -> list[Hold]:
        """The knobs that are known to change the job, and are not allowed to."""
        found: dict[str, Hold] = {}
        if (cause := self._neighbours) and self.baseline:
            found["mbs"] = Hold("mbs", frozenset(), _mixing(cause))
        for layout in self._runs:
            faults = [x for x in self.findings(layout) if x.state == "differs" and x.aspect != LOSS]
            if faults and self.fault(layout) and (knob := self._culprit(layout, faults[0])):
                value = layout.as_dict().get(knob, False)
                values = {value, *(found[knob].values if knob in found else ())}
                why = f"with {knob} {str(value).lower()} {faults[0].detail}"
                found[knob] = Hold(knob, frozenset(() if knob == "mbs" else values), why)
        return [hold for hold in found.values() if hold.knob not in self.allow]

    def is_held(self, layout: Layout) -> bool:
        """True if a hold rules out a trial of this layout."""
        values, own = layout.effective().as_dict(), self.baseline or self.reference
        return any(
            values.get(knob, False) in barred if barred else own and layout.mbs != own.mbs
            for knob, barred, _ in self.holds
        )

    @property
    def floor_run(self) -> Layout | None:
        """The reference, if it should run again to show how far rounding moves its gradient."""
        if self.reference not in self._runs or not any(map(self.doubt, self._runs)):
            return None
        first = self._runs[self.reference][0].number
        later = (t for t in self.trials if t.number > first and not t.is_void)
        repeats = sum(trial.layout.effective() == self.reference for trial in later)
        return self.reference if repeats < _MOST_FLOOR_RUNS else None

    def checks(self, repeated: Layout | None = None) -> Checks:
        """What the next launch should check. It is of a new layout, or of `repeated`."""
        runs = [_print(trial) for trial in self._runs.get(repeated, ())] if repeated else []
        return Checks(
            perturbs=repeated == self.reference and any(each.batch for each in runs),
            tests_neighbours=self._neighbours is None,
            tries_worst=not (self.fatal_case or any(each.survived for each in runs)),
        )

    @cached_property
    def fatal_case(self) -> str | None:
        """The worst case on which the baseline itself ran out of memory."""
        ended = (trial.result for trial in self.trials if trial.is_void and trial.result)
        return next((each.worst_case for each in ended if each.worst_case), None)

    def survived(self, layout: Layout) -> Sequence[str]:
        """The worst cases that a layout has run."""
        return max((_print(trial).survived for trial in self._runs.get(layout, ())), default=())

    def has_uneven_samples(self, layout: Layout) -> bool:
        """True if its samples differ in size, so that a later one may not fit."""
        batches = (_print(trial).batch for trial in self._runs.get(layout, ()))
        return any(batch.variance for batch in batches if batch)

    @cached_property
    def _runs(self) -> dict[Layout, list[Trial]]:
        """Each layout's trials that the probe has measured. A plain, whole one comes first."""
        found = defaultdict(list)
        for trial in self.trials:
            if trial.fingerprint and trial.fingerprint.settings:
                found[trial.layout.effective()].append(trial)
        return {
            layout: sorted(own, key=lambda t: (_print(t).is_perturbed, not _print(t).batch))
            for layout, own in found.items()
        }

    @cached_property
    def _problems(self) -> dict[Layout, str]:
        seen = ((trial.layout, trial.fingerprint) for trial in self.trials)
        return {x.effective(): f"the probe met {f.problem}" for x, f in seen if f and f.problem}

    @cached_property
    def _findings(self) -> dict[Layout, list[Finding]]:
        return {}

    @cached_property
    def _neighbours(self) -> str | None:
        """What makes the job's samples depend on each other: empty if nothing, None if unknown."""
        seen = (_print(trial).neighbours for own in self._runs.values() for trial in own)
        return max((each for each in seen if each is not None), default=None)

    @cached_property
    def _floor(self) -> float | None:
        assert self.reference is not None
        first, *others = self._runs[self.reference]
        again = (t for t in others if _print(t).is_perturbed and _print(t).gradient)
        return max((Pair(trial, first).gap for trial in again), default=None)

    def _find(self, layout: Layout) -> list[Finding]:
        found = list(self._of_neighbours(layout))
        if layout[BF16]:  # whatever the probe has seen of it
            found.append(Finding(PRECISION, "differs", "it rounds more coarsely"))
        if layout not in self._runs:
            why = self._problems.get(layout, _NO_STEP)
            found.append(Finding(EVERYTHING, "not compared", why))
        elif layout != self.reference and self.reference:
            # The newest whole run decides, as a resumed study may have another installation.
            plain = [t for t in self._runs[layout] if not _print(t).is_perturbed]
            own_run = max(plain or self._runs[layout], key=lambda t: (t.is_whole, t.number))
            found += Pair(own_run, self._runs[self.reference][0], self._floor).findings()
        return [*found, self._of_the_loss(layout)]

    def _of_neighbours(self, layout: Layout) -> Iterator[Finding]:
        if self.baseline and layout.mbs != self.baseline.mbs and layout in self._runs:
            if cause := self._neighbours:
                yield Finding(NEIGHBOURS, "differs", _mixing(cause))
            elif cause is not None:
                yield Finding(NEIGHBOURS, "same")

    def _of_the_loss(self, layout: Layout) -> Finding:
        losses = self.losses
        if why := losses.faults.get(layout):
            return Finding(LOSS, "differs", why)
        if steps := losses.compared.get(layout):
            norm = ", with the gradient's norm" * (layout in losses.with_norms)
            return Finding(LOSS, "same", f"over {counted(steps, 'step')}{norm}")
        why = "final.check_loss is off" if losses.is_off else "no two layouts logged it alike"
        return Finding(LOSS, "not compared", why)

    def _changes(self, layout: Layout) -> dict[str, Value]:
        """The knobs in which it differs from the reference. dp follows from the other sizes."""
        own = layout.as_dict()
        usual = (self.baseline or self.reference or layout).as_dict()
        names = sorted({*own, *usual} - {"dp"})
        return {k: own.get(k, False) for k in names if own.get(k, False) != usual.get(k, False)}

    def _culprit(self, layout: Layout, fault: Finding) -> str | None:
        """The one changed knob that no layout has changed in this way and stayed the same job."""
        sound = (x for x in self._runs if self._is_cleared(x, fault.aspect))
        cleared = {change for x in sound for change in self._changes(x).items()}
        suspects = [k for k, value in self._changes(layout).items() if (k, value) not in cleared]
        if fault.aspect == PRECISION and layout[BF16]:
            return BF16.name
        # Only the micro-batch goes into a batch, if the replicas are as many.
        is_of_mbs = fault.aspect in (BATCH, NEIGHBOURS) and self.reference is not None
        if is_of_mbs and "mbs" in suspects and self.reference and layout.dp == self.reference.dp:
            return "mbs"
        return suspects[0] if len(suspects) == 1 else None

    def _is_cleared(self, layout: Layout, aspect: str) -> bool:
        return any(x.aspect == aspect and x.state == "same" for x in self.findings(layout))


def _print(trial: Trial) -> Fingerprint:
    assert trial.fingerprint is not None
    return trial.fingerprint


def _mixing(cause: str) -> str:
    return f"a sample's gradient depends on the others in its micro-batch, through {cause}"
