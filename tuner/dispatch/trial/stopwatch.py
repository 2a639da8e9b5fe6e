"""Timing a trial's steps as they come, and deciding when enough have been timed.

A step is "applied" unless the optimizer skipped it. The fixed warm-up is the first applied steps,
which are never timed; a late warm-up is slow steps after it. A short step runs only some of its
micro-batches, and is extrapolated to a whole step. The leader is the fastest layout so far, and
the final (the `confirm` phase) measures the best layouts again.
"""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from tuner.dispatch.trial.short_steps import ShortSteps, Slope
from tuner.dispatch.trial.steady_state import SteadyState, steady_state
from tuner.knobs.layout import Layout
from tuner.logs.readings import Peak, SampledPeak, Step
from tuner.records import LATE_WARMUP, Measurement, Phase, StepRecord, StopHints, standard_error
from tuner.space.shortening import most_pairs
from tuner.spec.job import Job
from tuner.spec.schema import FINAL_STEPS
from tuner.trainers.context import warmup_steps

_STABLE_ERROR = 0.015
# A trial cannot win if its fastest step is below this share of the leader's speed, after one
# timed step and after more.
_HOPELESS_AT_ONCE, _HOPELESS = 0.5, 0.8
# Steps are cheap until they add up to half the launch, or to these seconds.
_CHEAP_S, _CHEAP_STEPS = 3.0, 28
# In units of `trial.timed_for`: how long a trial runs on to settle a doubt, and to wait for
# step times or memory that are plainly still moving.
_DOUBT_BUDGET, _TREND_BUDGET = 4, 10
_CLIMB = 0.01  # of the peak, over the last third of the steps
_CLIMB_ON_HOST = 0.1  # a process's resident size creeps for many harmless reasons
_SKIPS_TO_JUDGE = 6
# A step this many times the steady one, after the fixed warm-up, shows that the warm-up is longer.
_LATE_WARMUP_RATIO = 1.15


@dataclass
class Stopwatch:
    """Collects a trial's steps and memory peaks, and says when the trial may stop."""

    layout: Layout
    job: Job
    phase: Phase = "search"
    hints: StopHints = field(default_factory=StopHints)
    counts: tuple[int, ...] = ()  # each short step's micro-batches, where the launch fixes them
    launch_s: float = 0  # from the launch to the end of the first step
    peak: Peak = field(default_factory=Peak)
    has_enough: bool = False  # from then on it takes no more steps
    real_tokens: dict[int, float] = field(default_factory=dict)  # by step, without padding
    _steps: list[Step] = field(default_factory=list)
    _applied: list[Step] = field(default_factory=list)
    _times: list[float] = field(default_factory=list)  # of whole steps, after the fixed warm-up
    _reported: Peak = field(default_factory=Peak)
    _peaks: list[tuple[float | None, ...]] = field(default_factory=list)  # at each applied step

    def __post_init__(self) -> None:
        self._warmup, self._limits = warmup_steps(self.job.spec, self.layout), self.job.spec.trial
        slope = Slope.of(self.job, self.layout, *self.counts) if len(self.counts) == 1 else None
        is_users = self.job.spec.trainer is not None
        self._short = ShortSteps(self.layout.micro_batches, is_users, len(self.counts) > 1, slope)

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
        if len(self._applied) <= self._warmup:
            return
        if step.micro_batches and self._is_short:
            self._short.add(step.micro_batches, step.step_s)
            self._times = self._short.whole_s
        elif self._applied[-2].micro_batches not in (None, self.layout.micro_batches):
            # The short steps left a doubt, so the whole ones decide.
            self._warmup, self._times = len(self._applied) - 1, [step.step_s]
        else:
            self._times.append(step.step_s)
        self.has_enough = bool(self._times) and self._may_end()

    def add_loss(self, other_step: Step) -> None:
        """Fills in a recorded step's missing loss from the same step of another rank.

        In a pipeline, the rank whose clock is read may not be the one that has the loss.
        """
        for steps in (self._steps, self._applied):
            for index, step in enumerate(steps):
                if step.number == other_step.number and step.loss is None:
                    steps[index] = replace(step, loss=other_step.loss)

    @property
    def timed(self) -> int:
        """The number of steps, or pairs of short steps, timed after the fixed warm-up."""
        return len(self._times)

    @property
    def records(self) -> tuple[StepRecord, ...]:
        """Every step so far, as the study stores it."""
        untimed, applied, found = self._warmup + self._steady_start, 0, []
        seen: Counter[int] = Counter()  # short steps after the fixed warm-up, by their count
        for step in self._steps:
            applied += step.is_applied
            loss, norm = (
                x if x is None or math.isfinite(x) else None for x in (step.loss, step.grad_norm)
            )
            is_timed = step.is_applied and applied > untimed
            if is_timed and self._is_short and (count := step.micro_batches):
                seen[count] += 1
                is_timed = seen[count] > self._short.warmup_of(count)
            found.append(StepRecord(step.step_s, loss, norm, step.is_applied, is_timed))
        return tuple(found)

    @property
    def measurement(self) -> Measurement | None:
        """The speed, loss and memory measured so far, or None if no step has been timed."""
        if not self._times:
            return None
        timed = self._applied[self._warmup + self._steady_start :]
        waits_s = [step.data_wait_s for step in timed if step.data_wait_s is not None]
        counted = {s: n for s in timed if (n := self.real_tokens.get(s.number))}
        counted_s = sum(step.step_s for step in counted)
        if self._is_short:  # a short step reports the tokens of the whole one
            counted_s = len(counted) * statistics.median(self._times)
        measured = Measurement(
            steps_s=tuple(self._times[self._steady_start :]),
            tokens_per_step=self._tokens,
            loss=next((step.loss for step in reversed(timed) if step.loss is not None), None),
            mem_alloc_mib=self.peak.alloc_mib,
            mem_reserved_mib=self.peak.reserved_mib,
            source="extrapolated" if self._is_short else "measured",
            unit=self.job.spec.unit,
            data_wait_s=statistics.median(waits_s) if waits_s else None,
            context_mib=self.peak.context_mib,
            real_tokens_per_s=sum(counted.values()) / counted_s if counted else None,
        )
        if self._is_short:
            short = self._short
            return replace(
                measured,
                mean_s=measured.step_s + short.stalled_s if short.stalled_s else None,
                slope_error=short.slope.error if short.slope else 0,
                has_warmed_up_late=short.has_warmed_up_late(_LATE_WARMUP_RATIO),
                is_steady=not short.is_falling,
            )
        state = steady_state(self._times)
        return replace(
            measured,
            mean_s=float(f"{state.mean_s:.12g}"),  # so that equal steps give their own time
            mean_error=state.error if len(timed) > 1 else None,
            resolution_s=min(step.resolution_s for step in self._steps),
            has_warmed_up_late=max(self._times[: state.start], default=0)
            > _LATE_WARMUP_RATIO * state.mean_s,
            is_steady=not state.is_falling,
            is_memory_climbing=self._is_memory_climbing(),
        )

    @property
    def _tokens(self) -> int:
        return self.layout.gbs * self.job.spec.tokens_per_sample

    @property
    def _is_short(self) -> bool:
        """True if the steps are shortened, so that a whole step's time is extrapolated."""
        return self._applied[-1].micro_batches not in (None, self.layout.micro_batches)

    @property
    def _steady_start(self) -> int:
        """The index in `_times` of the first steady step."""
        return steady_state(self._times).start if self._times and not self._is_short else 0

    def _may_end(self) -> bool:
        """Returns True if more steps would not be worth their time.

        Call it only once a step has been timed.
        """
        limits, count = self._limits, len(self._times)
        timed_s = sum(step.step_s for step in self._applied[self._warmup :])
        is_quick = self.phase == "search" and self.job.spec.trainer is None
        most = limits.most_quick_steps if is_quick else limits.most_steps
        if self._is_short and is_quick:
            most = most_pairs(self.layout, most)
        pairs = (len(self._applied) - self._warmup) // 2  # with those that were warm-up
        if max(count, pairs) >= most:
            return True
        if self._is_short and not is_quick and self._needs_more_short_steps(timed_s):
            return False
        if self._is_short:
            # Two dear steps that agree need no third.
            is_dear = count > 1 and not is_quick and timed_s >= limits.timed_for / 2
            has_enough = count >= limits.steps or is_dear
            is_stable = has_enough and standard_error(self._times) <= _STABLE_ERROR
            return is_stable or timed_s >= limits.timed_for or self._is_hopeless()
        state = steady_state(self._times)
        if self._is_moving(state) and timed_s < _TREND_BUDGET * limits.timed_for:
            return False
        all_s = sum(step.step_s for step in self._steps)
        if self._is_in_doubt(state) and all_s < _DOUBT_BUDGET * limits.timed_for:
            return False
        may_be_warming = count < LATE_WARMUP + limits.steps and not is_quick
        if may_be_warming and self._can_wait_out_warmup(min(self._times)):
            return False
        if sum(self._times[state.start :]) >= limits.timed_for:
            return True
        if timed_s < max(_CHEAP_S, self.launch_s / 2) and count < _CHEAP_STEPS and not is_quick:
            return False
        steady = count - state.start
        if self.phase == "confirm":
            return steady >= max(limits.steps, FINAL_STEPS)
        is_stable = steady >= limits.steps and state.error <= _STABLE_ERROR
        return is_stable or self._is_hopeless() or steady >= max(limits.steps, FINAL_STEPS)

    def _needs_more_short_steps(self, timed_s: float) -> bool:
        """Returns True if a user's trainer may still be warming up, or may stall again.

        Steps in blocks then go on until they are whole. `timed_s` is the seconds of those so far.
        """
        short, limits = self._short, self._limits
        taken = self._applied[self._warmup :]
        may_be_warming = len(taken) <= LATE_WARMUP and self._is_below(_HOPELESS_AT_ONCE)
        is_in_doubt = short.is_in_doubt or may_be_warming
        if short.in_blocks:
            is_early = self.hints.may_warm_up_late and short.first_block <= LATE_WARMUP
            is_noisy = standard_error(self._times) > _STABLE_ERROR and not self._is_hopeless()
            return is_in_doubt or is_early or is_noisy
        if short.is_falling and timed_s < _TREND_BUDGET * limits.timed_for:
            return True
        if is_in_doubt and timed_s < _DOUBT_BUDGET * limits.timed_for:
            return True
        mean_s = timed_s / len(taken)
        return len(taken) < LATE_WARMUP + limits.steps and self._can_wait_out_warmup(mean_s)

    def _can_wait_out_warmup(self, step_s: float) -> bool:
        """Returns True if the steps are fast enough to run past any late warm-up.

        Steps that are all equally slow may be warm-up too. Only running past it shows that.
        """
        limits = self._limits
        most_s = 2 * max(limits.timed_for, self.launch_s)
        if self.hints.may_warm_up_late and self.job.spec.trainer:
            most_s = max(most_s, _TREND_BUDGET * limits.timed_for)
        return (LATE_WARMUP + limits.steps) * step_s < most_s

    def _is_moving(self, state: SteadyState) -> bool:
        """Returns True if step times are still falling or, in the final, memory is climbing."""
        return state.is_falling or (self.phase == "confirm" and self._is_memory_climbing())

    def _is_in_doubt(self, state: SteadyState) -> bool:
        """Returns True if stalls, noise, skipped steps or a late warm-up call for more steps."""
        skips = len(self._steps) - self._steps.index(self._applied[0]) - len(self._applied)
        may_be_warming = self.job.spec.trainer and len(self._times) <= LATE_WARMUP
        return (
            state.is_open
            or (state.error > 2 * _STABLE_ERROR and len(self._times) < FINAL_STEPS)
            or (0 < skips < _SKIPS_TO_JUDGE and len(self._times) < _CHEAP_STEPS)
            or bool(may_be_warming and self._is_below(_HOPELESS_AT_ONCE))
        )

    def _is_hopeless(self) -> bool:
        """Returns True if the trial is too far behind the leader to win."""
        return self._is_below(_HOPELESS if len(self._times) > 1 else _HOPELESS_AT_ONCE)

    def _is_below(self, share: float) -> bool:
        """Returns True if even the fastest step is below this share of the leader's speed."""
        return self._tokens / min(self._times) < share * (self.hints.to_beat or 0)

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
