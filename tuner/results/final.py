"""The final: the fastest few, measured again at the full batch and in turns.

The fastest of many noisy trials was partly lucky, so its search figure is never used to crown it.

A round runs each finalist once. The leader is the search's fastest layout that may win, and the
baseline is the user's present layout. A trial's `conditions` are the invocation of `tune` that ran
it (None in older studies) and its hosts. A disturbance is other work that slows a run, such as a
neighbour's job on the same node.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tuner.knobs.layout import Layout
from tuner.records import LATE_WARMUP, Measurement, Trial
from tuner.results.layout_results import LayoutResult
from tuner.results.screening import ScreenedRuns, screen
from tuner.spec.schema import FinalSettings

_WITHIN_REACH = 0.05  # of the leader's speed, beyond the errors of both
_OTHER_NODES = 0.25  # how much faster some nodes may be, short of being named as slow
_UNEVEN = 0.04  # the least scatter of a trial's steps that suggests a neighbour
_GROSS = 0.15  # a disturbance that spoils the figures, even if it cannot change the winner
_RESTARTS = 2  # after these, one round gives a verdict, or short allocations might never get one


@dataclass(frozen=True, eq=False)
class Finalist:
    """A layout in the final, with its runs there."""

    layout_result: LayoutResult
    runs: tuple[Trial, ...]  # complete, from this final, and all under the same conditions
    can_win: bool  # False for a baseline that is here only to be compared with


@dataclass(frozen=True)
class Final:
    """The state of the final: its finalists, their runs so far, and which run is next."""

    finalists: tuple[Finalist, ...]
    rounds: int
    extra_rounds: int  # the most that a disturbance adds
    restarts: int = 0  # times that it began again, on another day or on other nodes

    @classmethod
    def of(
        cls, layout_results: Sequence[LayoutResult], settings: FinalSettings, warms_up_late: bool
    ) -> "Final":
        """Chooses the finalists from layouts ranked fastest first, and gathers their runs.

        `warms_up_late` is True if some trial of the study was still slow after its fixed warm-up.
        """
        allowed = contenders(layout_results)
        chosen = [each for each in allowed[: settings.finalists] if _is_in_reach(each, allowed[0])]
        chosen += [
            e for e in layout_results if e.is_baseline and not e.has_failed and e not in chosen
        ]
        if settings.finalists > 1 and allowed:
            underrated = _underrated(allowed, warms_up_late)
            chosen += [each for each in underrated if each not in chosen][: settings.finalists]
        # A new finalist starts the final again, as do other conditions.
        start = max((each.trial.number for each in chosen), default=0)
        runs = [[t for t in e.repeats if t.measurement and t.number > start] for e in chosen]
        in_order = sorted((t for own in runs for t in own), key=lambda trial: trial.number)
        conditions = [trial.conditions for trial in in_order]
        finalists = (
            Finalist(each, tuple(t for t in own if t.conditions == conditions[-1]), each in allowed)
            for each, own in zip(chosen, runs, strict=True)
        )
        restarts = max(0, len(set(conditions)) - 1)
        return cls(tuple(finalists), settings.rounds, settings.extra_rounds, restarts)

    @property
    def is_decided(self) -> bool:
        """True once every finalist has run enough rounds for a verdict."""
        least = 1 if self.restarts >= _RESTARTS else self.rounds
        return bool(self.finalists) and self._rounds_run >= least

    @cached_property
    def screened(self) -> list[ScreenedRuns]:
        """The runs that count, for each finalist. Every finalist must have run."""
        searched = [each.layout_result.trial for each in self.finalists]
        return screen([each.runs for each in self.finalists], searched, min(2, self.rounds))

    @property
    def is_disturbed(self) -> bool:
        """True if its runs disagree by enough to change the winner, or to spoil the figures."""
        racing = (s for s, f in zip(self.screened, self.finalists, strict=True) if f.can_win)
        speeds = sorted(each.log_speed for each in racing)
        lead = speeds[-1] - speeds[-2] if len(speeds) > 1 else math.inf
        return any(each.doubt > min(lead, _GROSS) for each in self.screened)

    @property
    def planned(self) -> int:
        """The number of runs that the final needs, with any extra rounds."""
        return self._rounds_planned * len(self.finalists)

    @property
    def done(self) -> int:
        """The number of planned runs that are complete."""
        return sum(min(self._rounds_planned, len(each.runs)) for each in self.finalists)

    @property
    def due(self) -> Layout | None:
        """The layout to run next, or None if the final is complete.

        Each round reverses the order of the one before, so that a steady drift favours none.
        """
        if self.done == self.planned:
            return None
        waiting = [each for each in self.finalists if len(each.runs) == self._rounds_run]
        latest = max(waiting, key=lambda each: each.runs[-1].number if each.runs else 0)
        return latest.layout_result.layout

    @property
    def _rounds_run(self) -> int:
        return min((len(each.runs) for each in self.finalists), default=0)

    @cached_property
    def _rounds_planned(self) -> int:
        """The number of rounds to run.

        A disturbance adds whole rounds: once it is over, every finalist must run without it.
        """
        run, most = self._rounds_run, self.rounds + self.extra_rounds
        if run < self.rounds or run >= most or self.finalists[0].runs[0].conditions[0] is None:
            return self.rounds
        has_begun = any(len(each.runs) > run for each in self.finalists)
        return run + 1 if has_begun or self.is_disturbed else run


def contenders(layout_results: Sequence[LayoutResult]) -> list[LayoutResult]:
    """The layouts that may win, in the given order.

    They are in the spec's space, passed the loss check and have not failed in the final. Steady
    memory and headroom (enough memory to spare) are required only if some layout has them.
    """
    sound = [
        each for each in layout_results if each.is_eligible and not (each.has_failed or each.fault)
    ]
    # If memory climbed in every search trial, the trainer is at fault and no layout is.
    if not all(each.measurement.is_memory_climbing for each in layout_results):
        sound = [each for each in sound if not each.is_memory_climbing] or sound
    return [each for each in sound if each.has_headroom] or sound


def _is_in_reach(layout_result: LayoutResult, leader: LayoutResult, margin: float = 0) -> bool:
    """True if the layout's search speed is near enough to the leader's that it may be faster.

    `margin` widens the allowed gap, as a share of the layout's speed.
    """
    own, leaders = layout_result.measurement, leader.measurement
    reach = _WITHIN_REACH + 2 * (own.error + leaders.error) + margin
    return own.sustained_per_s * (1 + reach) >= leaders.sustained_per_s


def _underrated(allowed: Sequence[LayoutResult], warms_up_late: bool) -> list[LayoutResult]:
    """Layouts whose search times may be too slow, for a reason that a long run would not meet.

    The reasons are other conditions than the leader's, a disturbance and an unfinished warm-up.
    `allowed` holds the layouts that may win, fastest first, and must not be empty.
    """
    leader, leaders = allowed[0], {each.trial.conditions: each for each in reversed(allowed)}
    usual = sorted(_unevenness(each.measurement) for each in allowed)[(len(allowed) - 1) // 4]

    def may_be_faster(each: LayoutResult) -> bool:
        own, local = each.measurement, leaders[each.trial.conditions]
        if local is not leader and _is_in_reach(each, local):
            is_another_day = each.trial.conditions[0] != leader.trial.conditions[0]
            if is_another_day or _is_in_reach(each, leader, _OTHER_NODES):
                return True
        if _unevenness(own) > max(_UNEVEN, 3 * usual):
            # A neighbour that makes steps this uneven has slowed the quickest of them too.
            slowed = own.sustained_s / min(own.steps_s) * math.exp(4 * _unevenness(own)) - 1
            return _is_in_reach(each, local, slowed)
        was_cut_early = len(own.steps_s) <= LATE_WARMUP and not own.has_warmed_up_late
        return not own.is_steady or (warms_up_late and was_cut_early and own.mean_s is not None)

    found = filter(may_be_faster, allowed[1:])
    return sorted(found, key=lambda each: each is not leaders[each.trial.conditions])


def _unevenness(measurement: Measurement) -> float:
    """The step time's relative standard deviation, without regular or lone stalls; 0 if unknown."""
    return (measurement.mean_error or 0) * math.sqrt(len(measurement.steps_s))
