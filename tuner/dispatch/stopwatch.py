"""A trial's steps, as they come: what they measure, and when more would tell nothing."""

import statistics
from dataclasses import dataclass, field

from tuner.logs.readings import Peak, Step
from tuner.records import Measurement
from tuner.space.layout import Layout
from tuner.space.shortening import Pairing, most_pairs
from tuner.spec.schema import Spec

_STABLE_ERROR = 0.015
# A trial cannot win if its fastest step is below this share of the leader's speed, after one
# timed step and after more.
_HOPELESS_AT_ONCE, _HOPELESS = 0.5, 0.8


@dataclass
class Stopwatch:
    layout: Layout
    spec: Spec
    to_beat: float | None  # in tokens a second
    peak: Peak = field(default_factory=Peak)
    _whole_steps_s: list[float] = field(default_factory=list)
    _waits_s: list[float] = field(default_factory=list)
    _pairing: Pairing = field(default_factory=Pairing)
    _last: Step | None = None
    _applied: int = 0
    _timed_s: float = 0

    def add(self, step: Step) -> None:
        self._applied += step.is_applied
        if not step.is_applied or self._applied <= self.spec.trial.warmup_steps:
            return
        whole = self.layout.micro_batches
        self._whole_steps_s += self._pairing.whole_s(step.micro_batches, step.step_s, whole)
        self._last = step
        if step.data_wait_s is not None:
            self._waits_s.append(step.data_wait_s)
        self._timed_s += step.step_s

    @property
    def timed(self) -> int:
        return len(self._whole_steps_s)

    @property
    def measurement(self) -> Measurement | None:
        last = self._last
        if last is None or not self.timed:
            return None
        is_whole = last.micro_batches in (None, self.layout.micro_batches)
        return Measurement(
            steps_s=tuple(self._whole_steps_s),
            tokens_per_step=self.layout.gbs * self.spec.tokens_per_sample,
            loss=last.loss,
            mem_alloc_mib=self.peak.alloc_mib,
            mem_reserved_mib=self.peak.reserved_mib,
            source="measured" if is_whole else "extrapolated",
            unit=self.spec.unit,
            data_wait_s=statistics.median(self._waits_s) if self._waits_s else None,
            context_mib=self.peak.context_mib,
        )

    def has_run_long(self) -> bool:
        """A long step is the mean of many micro-batches already."""
        limits, measured = self.spec.trial, self.measurement
        if measured is None:
            return False
        is_short = measured.source == "extrapolated"
        most = most_pairs(self.layout, limits.most_steps) if is_short else limits.most_steps
        return self.timed >= most or self._timed_s >= limits.timed_for

    def has_enough(self) -> bool:
        measured = self.measurement
        if measured is None:
            return False
        share = _HOPELESS if self.timed > 1 else _HOPELESS_AT_ONCE
        if self.to_beat and measured.tokens_per_step / min(measured.steps_s) < share * self.to_beat:
            return True
        is_stable = self.timed >= self.spec.trial.steps and measured.error <= _STABLE_ERROR
        return is_stable or self.has_run_long()
