"""A trial's steps, as they come: what they measure, and when more would tell nothing."""

from dataclasses import dataclass, field

from tuner.records import Measurement
from tuner.space.shortening import extrapolated_s
from tuner.spec.schema import TrialLimits
from tuner.trainers.base import Step

_STABLE_ERROR = 0.015
# A trial cannot win if its fastest step is below this share of the leader's speed, after one
# timed step and after more.
_HOPELESS_AT_ONCE, _HOPELESS = 0.5, 0.8


@dataclass
class Stopwatch:
    micro_batches: int  # in a whole step
    tokens_per_step: int
    limits: TrialLimits
    to_beat: float | None  # in tokens a second
    _whole_steps_s: list[float] = field(default_factory=list)
    _short: tuple[int, float] | None = None  # the first of a pair
    _last: Step | None = None
    _timed_s: float = 0

    def add(self, step: Step) -> None:
        if not step.is_timed:
            return
        count = step.micro_batches or self.micro_batches
        if count == self.micro_batches:
            self._whole_steps_s.append(step.step_s)
        elif self._short and self._short[0] != count:
            few, many = sorted([self._short, (count, step.step_s)])
            self._whole_steps_s.append(extrapolated_s(few, many, self.micro_batches))
            self._short = None
        else:
            self._short = count, step.step_s
        self._last = step
        self._timed_s += step.step_s

    @property
    def timed(self) -> int:
        return len(self._whole_steps_s)

    @property
    def measurement(self) -> Measurement | None:
        last = self._last
        if last is None or not self.timed:
            return None
        is_whole = last.micro_batches in (None, self.micro_batches)
        return Measurement(
            steps_s=tuple(self._whole_steps_s),
            tokens_per_step=self.tokens_per_step,
            loss=last.loss,
            mem_alloc_mib=last.mem_alloc_mib,
            mem_reserved_mib=last.mem_reserved_mib,
            source="measured" if is_whole else "extrapolated",
        )

    def has_run_long(self) -> bool:
        """A long step is the mean of many micro-batches already."""
        return self.timed > 0 and self._timed_s >= self.limits.timed_for

    def has_enough(self) -> bool:
        measured = self.measurement
        if measured is None:
            return False
        share = _HOPELESS if self.timed > 1 else _HOPELESS_AT_ONCE
        if self.to_beat and self.tokens_per_step / min(measured.steps_s) < share * self.to_beat:
            return True
        is_stable = self.timed >= self.limits.steps and measured.error <= _STABLE_ERROR
        return is_stable or self.has_run_long()
