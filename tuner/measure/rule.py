"""The rule: what runs next, and for how long.

Each option, be it a new layout, a repeat or more steps, has an expected gain in the winner's speed
and a cost in seconds. The one that gains most for its seconds is taken, while that beats the price
of time. A measurement gains only if it may change the winner (the knowledge gradient; Frazier,
Powell and Dayanik 2008). The leader is the fastest contender: a layout that may win.
"""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from tuner.knobs.layout import Layout
from tuner.measure.level import Array
from tuner.measure.speeds import SPREADS, Run, Speeds
from tuner.records import Checks, Phase, Trial
from tuner.spec.schema import Budget, FinalSettings, TrialLimits
from tuner.spec.units import clock, span

_LONG_STUDY = 8  # launches, after which each further one must promise more
_GRACE_S = 300  # people tune commands that they have cut down, so a run's length counts after this
_FREE_S = 3  # steps that add up to less cost nothing beside any launch
_YOUNG = 16  # steps, within which a warm-up may be flat
_LEADER, _RIVAL = 1.25, 0.25  # times its start: the steps of an older launch that count as cheap
_LATE = 1.5  # times the level: steps that were all this slow were plainly warm-up
_LONGEST = 10  # times its start or `timed_for`: the most that a launch waits for a trend to end
_REPEAT = 3.5  # times its start: what a repeat of a close layout costs, with its steps
_USUAL_ROUNDS = 2  # `final.extra_rounds` come on top of these, where no rounds are stated
_IN_REACH = 0.05  # a layout that may be this close to the leader is a finalist of stated rounds
_MOST_WEIGHED = 50  # the fastest contenders


class Option(NamedTuple):
    """Something to run."""

    gain: float  # expected, as a share of the winner's speed
    seconds: float

    @property
    def rate(self) -> float:
        """The gain for each second."""
        return self.gain / self.seconds


@dataclass(frozen=True)
class Price:
    """What time costs: the least that an option must gain."""

    launches: int = 0  # so far
    min_gain: float = 0
    usual_s: float | None = None  # the least that a launch has cost, on average
    run_s: float = math.inf  # of the training that the study is for, at the leader's speed
    spent_s: float = 0

    @property
    def bar(self) -> float:
        """The gain that is worth a usual launch. It rises, so that every study ends."""
        return (self.min_gain or Budget().min_gain) * max(1, 1 + 2 * (self.launches - _LONG_STUDY))

    def refuses(self, option: Option, added_s: float = 0) -> str | None:
        """Says why the option is not worth its seconds, if so.

        `added_s` is what it would add to the start of the run as well.
        """
        gain, seconds = option
        saved_s = gain * self.run_s - added_s if self.run_s < math.inf else math.inf
        if (self.spent_s > _GRACE_S or added_s) and saved_s < seconds:
            return (
                f"no trial is worth its cost: the best would take {clock(seconds)}, and is "
                f"expected to save {clock(max(0, saved_s))} of a run of "
                f"{span(self.run_s / 3600)}. For a longer run, give --tokens or --samples"
            )
        if gain < (least := self.bar * seconds / (self.usual_s or seconds)):
            return (
                f"more trials are unlikely to pay: the most promising is expected to gain "
                f"{gain:.2%}, and its time is worth {least:.2%}"
            )
        return None


@dataclass(frozen=True)
class Terms:
    """How a launch is to run, and what ends it."""

    rule: "Rule" = field(default_factory=lambda: Rule())
    purpose: Phase = "search"  # `confirm` runs whole steps, cold, in either phase
    most_s: float = math.inf  # it ends within this, if any step has been timed
    patience_s: float = math.inf  # it is given up if no step has ended by then
    checks: Checks = field(default_factory=Checks)


@dataclass(frozen=True)
class Rule:
    """What is worth running, after these runs."""

    runs: Sequence[Run] = ()  # in their order
    contenders: Sequence[Layout] = ()  # fastest first
    baseline: Layout | None = None  # if it has run, and may run again
    price: Price = field(default_factory=Price)
    limits: TrialLimits = field(default_factory=TrialLimits)
    final: FinalSettings = field(default_factory=FinalSettings)
    cold_start_s: float = 0  # of the trainer, as the survey measured it
    doubts_loss: bool = False  # a layout would lead, had it not failed the loss check

    @cached_property
    def speeds(self) -> Speeds:
        """The model. There must be a run."""
        return Speeds(self.runs)

    def goes_on(self, trial: Trial) -> bool:
        """True if a running launch, as timed so far, should take more steps."""
        run, found = Run.of(trial), trial.measurement
        assert found is not None
        stepped_s, start_s = sum(run.times_s[1:]), run.start_s
        now = self._with(run)
        is_leader = now.contenders[0] == run.layout
        # Steps are cheap beside a second start. A young launch may be in a flat warm-up, and all
        # later layouts are compared with the leader.
        is_young = len(run.times_s) < _YOUNG
        cheap_s = start_s * (1 if is_young else _LEADER if is_leader else _RIVAL)
        if stepped_s < max(cheap_s, _FREE_S) or len(run.times_s) < self._late_warmup:
            return True
        if not found.is_steady or (is_leader and found.is_memory_climbing):
            return stepped_s < _LONGEST * max(start_s, self.limits.timed_for)
        # Twice the steps would about halve its own variance.
        variance = now.speeds.runs[-1].variance + 1e-12
        added = 1 / (variance / 2 + SPREADS**2) - 1 / (variance + SPREADS**2)
        option = Option(now._gain(run.layout, 1 / added), stepped_s)
        return not replace(self.price, usual_s=self.price.usual_s or start_s).refuses(option)

    def profiles(self, trial: Trial) -> bool:
        """True if a launch that has been timed leads, or is the baseline, and has no profile."""
        run = Run.of(trial)
        own = (each.trial.result for each in self.runs if each.layout == run.layout)
        is_wanted = run.layout in (self.baseline, self._with(run).contenders[0])
        return is_wanted and not any(each and each.profile for each in own)

    def _with(self, run: Run) -> "Rule":
        """The rule as it would be with a running launch among its runs."""
        rivals = [x for x in self.contenders[:_MOST_WEIGHED] if x != run.layout]
        now = replace(self, runs=[*self.runs, _as_the_last(run, self.runs)])
        return replace(now, contenders=sorted([run.layout, *rivals], key=now.speeds.mean)[::-1])

    def terms(self, option: Option, left_s: float, is_whole: bool, added_s: float) -> Terms | None:
        """How a new layout is to run, or None if it does not fit in `left_s` seconds.

        A whole launch is its own proof. Any other needs time for one, as may the leader.
        `added_s` is what its switches are expected to add to its start.
        """
        whole_s, start_s = self.whole_s(), self.start_s(is_whole=False)
        is_alone = len(self.contenders) == 1 and self.runs[0].trial.is_whole
        owed_s = 0 if is_alone else sum(map(self.whole_s, self.owed))
        # Whole steps from a cold start may cost less than the second launch that they save.
        is_whole |= bool(self.runs) and whole_s <= 2 * start_s
        is_whole |= left_s < option.seconds + whole_s
        kept_s = max(owed_s, 0 if is_whole else whole_s)
        needed_s = whole_s + added_s if is_whole else option.seconds
        if self.runs and left_s < needed_s + kept_s:
            return None
        # With no run to repay it, a slow start may take as long as the study has.
        price = self.price
        worth_s = option.gain * price.run_s if price.run_s < math.inf else price.spent_s
        patience_s = max(worth_s, start_s + added_s) if added_s else math.inf
        return Terms(self, "confirm" if is_whole else "search", left_s - kept_s, patience_s)

    def repeat(self) -> tuple[Layout, Option] | None:
        """The contender whose repeat gains the most for its seconds, if one is worth them."""
        most = (self.final.rounds or _USUAL_ROUNDS) + self.final.extra_rounds
        # A repeat runs on while that pays, so it is about as exact and long as the best run so far.
        variance = min((run.variance for run in self.runs), default=0) + SPREADS**2
        usual_s = max(_REPEAT * self.start_s(is_whole=True), _FREE_S)
        options = [
            (x, Option(self._gain(x, variance), max(self.whole_s(x), usual_s)))
            for x in self.contenders[:_MOST_WEIGHED]
            if self._may_join(x) and self._repeats[x] < most
        ]
        worthy = (each for each in options if not self.price.refuses(each[1]))
        return max(worthy, key=lambda each: each[1].rate, default=None)

    @cached_property
    def owed(self) -> list[Layout]:
        """The launches that must run before there is a winner, whatever they gain, in their order.

        The leader must have run whole, and the baseline on the same day. A second run of the
        baseline shows whether its own loss varies. Stated rounds run in turns, each the reverse of
        the last, so that a steady drift favours none.
        """
        if not self.contenders:
            return []
        leader, whole = self.contenders[0], [run for run in self.runs if run.trial.is_whole]
        if rounds := self.final.rounds:
            done = Counter(run.layout for run in whole if run.trial.phase == "confirm")
            last = {run.layout: n for n, run in enumerate(whole) if done[run.layout]}
            due = [(n, x) for x in self._finalists() for n in range(done[x], rounds)]
            return [x for _, x in sorted(due, key=lambda each: (each[0], -last.get(each[1], 0)))]
        if leader not in {run.layout for run in whole} and self._may_join(leader):
            return [leader]
        days = {run.trial.conditions[0] for run in self.runs if run.layout == leader}
        own = [run.trial.conditions[0] for run in whole if run.layout == self.baseline]
        is_due = days.isdisjoint(own) or (self.doubts_loss and len(own) == 1)
        return [x for x in [self.baseline] if x and is_due and not self._repeats[x]]

    def start_s(self, *, is_whole: bool) -> float:
        """The seconds until a launch's first step has ended."""
        timed = [(run.trial.is_whole, run.start_s) for run in self.runs]
        alike = [each for kind, each in timed if kind == is_whole]
        usual_s = statistics.median(alike or [each for _, each in timed] or [self.cold_start_s])
        return usual_s if alike or not is_whole else usual_s + self.cold_start_s * bool(timed)

    def whole_s(self, layout: Layout | None = None) -> float:
        """The least seconds of a whole launch of a layout that has run, or else of the leader."""
        layout = layout or next(iter(self.contenders), None)
        run = next((run for run in reversed(self.runs) if run.layout == layout), None)
        return self.start_s(is_whole=True) + (run.whole_steps_s(self.limits) if run else 0)

    def _gain(self, layout: Layout, variance: Array) -> float:
        """What one more measurement of a layout, of this variance, adds to the winner's speed."""
        leader, *rivals = self.contenders[:_MOST_WEIGHED]
        leads, shifts = self.speeds.shifts(layout, variance, leader, rivals)
        z = -np.abs(leads) / (shifts + 1e-12)
        gains = shifts * (z * ndtr(z) + np.exp(-z * z / 2) / math.sqrt(2 * math.pi))
        return float(self.speeds.chances @ gains.sum(axis=1))

    @cached_property
    def _repeats(self) -> Counter[Layout]:
        """Each layout's runs since the last new one: the final so far."""
        searched = [n for n, run in enumerate(self.runs, 1) if run.trial.phase == "search"]
        return Counter(run.layout for run in self.runs[max(searched, default=0) :])

    def _may_join(self, layout: Layout) -> bool:
        """False if the final has as many other layouts as `final.finalists` allows."""
        others = {x for x in self._repeats if x in self.contenders} - {layout, self.baseline}
        return layout == self.baseline or len(others) < self.final.finalists

    def _finalists(self) -> list[Layout]:
        """Those that stated rounds are for: the fastest few within reach, and the baseline."""
        leader, speeds = self.contenders[0], self.speeds
        near = (x for x in self.contenders if speeds.chance_within(_IN_REACH, x, [leader]) > 0.1)
        begun = [x for x in self.contenders if x in self._repeats and x != self.baseline]
        chosen = list(dict.fromkeys([*begun, *near]))[: self.final.finalists]
        return list(dict.fromkeys(filter(None, [*chosen, self.baseline])))

    @cached_property
    def _late_warmup(self) -> int:
        """The steps that pass the longest warm-up that a launch has shown; 0 if none was late."""
        late = [
            run.start
            for run in self.runs
            if run.trial.is_whole and run.start > self.limits.warmup_steps
            if min(run.times_s[: run.start]) > _LATE * statistics.fmean(run.times_s[run.start :])
        ]
        return max(late) + self.limits.steps if late else 0


def _as_the_last(run: Run, earlier: Sequence[Run]) -> Run:
    """A running launch under the last one's conditions, as its own are recorded when it ends."""
    assert run.trial.result is not None
    if not (last := earlier and earlier[-1].trial.result):
        return run
    result = replace(run.trial.result, invocation=last.invocation, hosts=last.hosts)
    return replace(run, trial=replace(run.trial, result=result))
