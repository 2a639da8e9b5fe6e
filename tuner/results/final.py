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
from tuner.results.race import Entry, is_beaten, second_round
from tuner.results.screening import ScreenedRuns, screen
from tuner.spec.schema import FinalSettings

USUAL_ROUNDS = 2  # the most in a race that nothing disturbs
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

    @property
    def entry(self) -> Entry:
        """What the race goes by. It must have run."""
        return Entry(self.layout_result.trial, self.runs[0], self.can_win)


@dataclass(frozen=True)
class Final:
    """The state of the final: its finalists, their runs so far, and which run is next."""

    finalists: tuple[Finalist, ...]  # in the order of their first runs
    rounds: int | None  # None is a race, in which a finalist runs only while that may matter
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
        underrated = _underrated(allowed, warms_up_late) if allowed else []
        if settings.finalists > 1:
            chosen += [each for each in underrated if each not in chosen][: settings.finalists]
        # A new finalist starts the final again, as do other conditions.
        start = max((each.trial.number for each in chosen), default=0)
        runs = [[t for t in e.repeats if t.measurement and t.number > start] for e in chosen]
        in_order = sorted((t for own in runs for t in own), key=lambda trial: trial.number)
        conditions = [trial.conditions for trial in in_order]
        finalists = [
            Finalist(each, tuple(t for t in own if t.conditions == conditions[-1]), each in allowed)
            for each, own in zip(chosen, runs, strict=True)
        ]
        if settings.rounds is None and finalists and finalists[0].can_win and finalists[0].runs:
            finalists = [
                each
                for each in finalists
                if each.runs or each.layout_result.is_baseline or each.layout_result in underrated
                or not is_beaten(each.layout_result.trial, finalists[0].entry)
            ]  # fmt: skip
        restarts = max(0, len(set(conditions)) - 1)
        return cls(tuple(finalists), settings.rounds, settings.extra_rounds, restarts)

    @property
    def is_decided(self) -> bool:
        """True once every finalist has run often enough for a verdict."""
        if self.restarts >= _RESTARTS:
            return bool(self.finalists) and all(each.runs for each in self.finalists)
        needed = zip(self.finalists, self._regular_runs, strict=True)
        return bool(self.finalists) and all(len(each.runs) >= count for each, count in needed)

    @cached_property
    def screened(self) -> list[ScreenedRuns]:
        """The runs that count, for each finalist. Every finalist must have run."""
        searched = [each.layout_result.trial for each in self.finalists]
        return screen([each.runs for each in self.finalists], searched, min(2, self.rounds or 2))

    @property
    def is_disturbed(self) -> bool:
        """True if its runs disagree by enough to change the winner, or to spoil the figures."""
        racing = (s for s, f in zip(self.screened, self.finalists, strict=True) if f.can_win)
        speeds = sorted(each.log_speed for each in racing)
        lead = speeds[-1] - speeds[-2] if len(speeds) > 1 else math.inf
        return any(each.doubt > min(lead, _GROSS) for each in self.screened)

    @property
    def most(self) -> int:
        """The most runs that these finalists can take, if every round is disturbed."""
        return len(self.finalists) * ((self.rounds or USUAL_ROUNDS) + self.extra_rounds)

    @property
    def done(self) -> int:
        """The number of runs that these finalists have completed."""
        return sum(len(each.runs) for each in self.finalists)

    @property
    def due(self) -> Layout | None:
        """The layout to run next, or None if the final is complete.

        Each round reverses the order of the one before, so that a steady drift favours none.
        """
        planned = zip(self.finalists, self._planned_runs, strict=True)
        waiting = [each for each, count in planned if len(each.runs) < count]
        first = min(
            waiting,
            key=lambda each: (len(each.runs), -each.runs[-1].number if each.runs else 0),
            default=None,
        )
        return first.layout_result.layout if first else None

    @cached_property
    def _regular_runs(self) -> list[int]:
        """The number of runs for each finalist, without those that a disturbance adds."""
        finalists = self.finalists
        has_first_round = all(each.runs for each in finalists)
        if self.rounds or not (has_first_round and any(each.can_win for each in finalists)):
            return [self.rounds or 1] * len(finalists)
        return [1 + again for again in second_round([each.entry for each in finalists])]

    @cached_property
    def _planned_runs(self) -> list[int]:
        """The number of runs for each finalist.

        A disturbance adds whole rounds: once it is over, every finalist must run without it.
        """
        regular, run = self._regular_runs, [len(each.runs) for each in self.finalists]
        extra = [count - least for count, least in zip(run, regular, strict=True)]
        if min(extra, default=-1) < 0 or self.finalists[0].runs[0].conditions[0] is None:
            return regular
        if self.rounds is None and len(set(run)) == 1 and not self.is_disturbed:
            return run  # whole rounds, as when `final.rounds` was stated before
        most = self.extra_rounds + (self.rounds or USUAL_ROUNDS) - max(regular)
        goes_on = max(extra) > min(extra) or self.is_disturbed
        return [least + min(most, min(extra) + goes_on) for least in regular]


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
