"""Collecting a trial's steps as they come, until the rule has enough.

A step is "applied" unless the optimizer skipped it. The first applied steps are never timed. A
short step runs only some of its micro-batches.
"""

import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from tuner.adapters.context import warmup_steps
from tuner.dispatch.trial.short_steps import Slope, whole_steps
from tuner.knobs.layout import Layout
from tuner.logs.readings import Peak, SampledPeak, Step
from tuner.measure.level import Level, level_of
from tuner.measure.rule import Terms
from tuner.records import Measurement, Outcome, Result, StepRecord, Trial
from tuner.spec.job import Job

_ASKING = 1.15  # the rule is asked again once the steps have grown by this factor
_STOPPING_S = 3.0  # to end the ranks before a budget does
_CLIMB = 0.01  # of the peak, over the last third of the steps
_CLIMB_ON_HOST = 0.1  # a process's resident size creeps for many harmless reasons


@dataclass
class Stopwatch:
    """Collects a trial's steps and memory peaks, and says when the trial may stop."""

    layout: Layout
    job: Job
    terms: Terms = field(default_factory=Terms)
    counts: tuple[int, ...] = ()  # each short step's micro-batches, where the launch fixes them
    is_cold: bool = True
    launch_s: float = 0  # from the launch to the end of the first step
    peak: Peak = field(default_factory=Peak)
    has_enough: bool = False  # from then on it takes no more steps
    real_tokens: dict[int, float] = field(default_factory=dict)  # by step, without padding

    def __post_init__(self) -> None:
        self._began, self._warmup = time.monotonic(), warmup_steps(self.job.spec, self.layout)
        self._whole = self.layout.micro_batches
        self._slope = (
            Slope.of(self.job, self.layout, *self.counts) if len(self.counts) == 1 else None
        )
        self._steps, self._applied = list[Step](), list[Step]()
        self._times = defaultdict[int, list[float]](list)  # after the warm-up, by their count
        self._reported = Peak()
        self._peaks: list[tuple[float | None, ...]] = []  # at each applied step
        self._ask_at = 0.0
        self._levels: dict[int, Level] | None = None

    def add_peak(self, peak: Peak) -> None:
        """Records a memory peak, whether the trainer reported it or tune sampled it."""
        self.peak = self.peak.highest(peak)
        if not isinstance(peak, SampledPeak):
            self._reported = self._reported.highest(peak)

    def add(self, step: Step) -> None:
        """Records a step and updates `has_enough`."""
        if self.has_enough:
            return
        self._steps.append(step)
        if not step.is_applied:
            return
        self._applied.append(step)
        reported = self._reported
        self._peaks.append((reported.alloc_mib, reported.reserved_mib, self.peak.reserved_mib))
        if len(self._applied) > self._warmup:
            self._times[self._count(step)].append(step.step_s)
            self._levels = None
            self.has_enough = bool(self.timed) and self._may_end()

    def add_loss(self, other_step: Step) -> None:
        """Fills in a recorded step's missing loss from the same step of another rank.

        In a pipeline, the rank whose clock is read may not be the one that has the loss.
        """
        for steps in (self._steps, self._applied):
            for index, step in enumerate(steps):
                if step.number == other_step.number and step.loss is None:
                    steps[index] = replace(step, loss=other_step.loss)

    @property
    def is_overdue(self) -> bool:
        """True if the launch has taken longer over its first step than it is worth."""
        return not self._steps and time.monotonic() - self._began > self.terms.patience_s

    @property
    def left_s(self) -> float:
        """The seconds until the ranks must be stopped."""
        return self.terms.most_s - (time.monotonic() - self._began) - _STOPPING_S

    @property
    def wants_profile(self) -> bool:
        """True if its steps are whole, and of a layout that the rule wants a profile of."""
        return not self.has_short_steps and self.terms.rule.profiles(self._trial)

    @property
    def timed(self) -> int:
        """The number of steps, or pairs of short steps, timed after the fixed warm-up."""
        times = self._times
        is_known = self._whole in times or len(times) > (self._slope is None)
        return len(times[max(times)]) if is_known else 0

    @property
    def has_short_steps(self) -> bool:
        """True if some step has run fewer micro-batches than the layout's."""
        return any(self._count(step) != self._whole for step in self._steps)

    @property
    def records(self) -> tuple[StepRecord, ...]:
        """Every step so far, as the study stores it."""
        levels, applied, found = self._settled() if self.timed else {}, 0, []
        seen: Counter[int] = Counter()  # steps after the fixed warm-up, by their count
        for step in self._steps:
            applied += step.is_applied
            count, is_timed = self._count(step), False
            if step.is_applied and applied > self._warmup and count in levels:
                seen[count] += 1
                is_timed = seen[count] > levels[count].start
            loss, norm = (
                x if x is None or math.isfinite(x) else None for x in (step.loss, step.grad_norm)
            )
            found.append(StepRecord(step.step_s, loss, norm, step.is_applied, is_timed))
        return tuple(found)

    @property
    def measurement(self) -> Measurement | None:
        """The speed, loss and memory measured so far, or None if no step has been timed."""
        if not self.timed:
            return None
        levels, is_short = self._settled(), self._whole not in self._times
        slope = self._slope if is_short and self._slope else Slope(1, 0)
        steps_s, mean_s, error = whole_steps(self._times, levels, self._whole, slope)
        timed = [s for s, r in zip(self._steps, self.records, strict=True) if r.is_timed]
        waits_s = [step.data_wait_s for step in timed if step.data_wait_s is not None]
        counted = {s: n for s in timed if (n := self.real_tokens.get(s.number))}
        counted_s = sum(step.step_s for step in counted)
        return Measurement(
            steps_s=tuple(steps_s),
            tokens_per_step=self.layout.gbs * self.job.spec.tokens_per_sample,
            loss=next((step.loss for step in reversed(timed) if step.loss is not None), None),
            mem_alloc_mib=self.peak.alloc_mib,
            mem_reserved_mib=self.peak.reserved_mib,
            source="extrapolated" if is_short else "measured",
            unit=self.job.spec.unit,
            data_wait_s=statistics.fmean(waits_s) if waits_s else None,
            context_mib=self.peak.context_mib,
            mean_s=mean_s,
            mean_error=error,
            resolution_s=0 if is_short else min(step.resolution_s for step in self._steps),
            is_steady=not any(level.is_falling for level in levels.values()),
            is_memory_climbing=self._is_memory_climbing(),
            real_tokens_per_s=sum(counted.values()) / counted_s if counted else None,
            start_s=max(self.launch_s, self._steps[0].step_s),
            is_whole=self.is_cold and not self.has_short_steps,
        )

    def _count(self, step: Step) -> int:
        return step.micro_batches or self._whole

    def _settled(self) -> dict[int, Level]:
        """The level of the whole steps, or else of each count of short ones."""
        if self._levels is None:
            counts = [self._whole] if self._whole in self._times else self._times
            self._levels = {n: level_of(self._times[n], self._tokens(n)) for n in counts}
        return self._levels

    def _tokens(self, count: int) -> list[float]:
        """The real tokens of the steps of this count. The mean stands in until all ranks report."""
        usual = statistics.fmean(self.real_tokens.values() or [0])
        steps = (step for step in self._applied[self._warmup :] if self._count(step) == count)
        return [self.real_tokens.get(step.number, usual) for step in steps]

    def _may_end(self) -> bool:
        """True once a limit is reached, or more steps would not be worth their time."""
        limits, step_s = self.job.spec.trial, self._steps[-1].step_s
        is_last_short = len(self._steps) + 1 >= len(self.counts) > 1  # whole ones would follow
        if self.timed >= limits.most_steps or step_s > self.left_s or is_last_short:
            return True
        timed_s = sum(map(sum, self._times.values()))
        if (self.timed < limits.steps and timed_s < limits.timed_for) or self.timed < self._ask_at:
            return False
        self._ask_at = _ASKING * self.timed
        return not self.terms.rule.goes_on(self._trial)

    @property
    def _trial(self) -> Trial:
        return Trial(0, self.layout, Result(Outcome.OK, self.measurement, steps=self.records))

    def _is_memory_climbing(self) -> bool:
        """Returns True if a memory peak kept rising over the last third of the steps.

        Optimizer state is allocated in the first step, so that step is left out.
        """
        window = self._peaks[1:][-1 - max(2, len(self._peaks) // 3) :]
        least = (_CLIMB, _CLIMB, _CLIMB if self.job.device == "cuda" else _CLIMB_ON_HOST)
        return any(map(_climbs, zip(*window, strict=True), least))


def _climbs(peaks: Sequence[float | None], least: float) -> bool:
    """Returns True if the peaks rose more than once, and by over the share `least` in all."""
    known = [peak for peak in peaks if peak]
    rises = sum(after > before for before, after in pairwise(known))
    return rises > 1 and known[-1] > (1 + least) * known[0]
