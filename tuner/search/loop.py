"""The search loop: propose a trial, dispatch it, record its result.

A trial of the `search` phase tries a new layout, and one of the final, `confirm`, repeats one.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import filterfalse

from tuner.dispatch.base import Dispatcher
from tuner.knobs.layout import Layout
from tuner.knobs.levers import BF16
from tuner.knobs.switches import added_start_s
from tuner.measure.rule import Option, Price, Rule, Terms
from tuner.records import Checks, Ending, Outcome, Phase, Trial, needs_whole_steps
from tuner.results.ranking import Ranking
from tuner.results.sameness import on_a_hold
from tuner.search.budget import TimeBudget
from tuner.search.candidates import CandidatePool, Candidates, budget_spent
from tuner.search.levers import levers_for
from tuner.search.neighbours import Neighbours
from tuner.search.running import Listener, RunningTrials, TrialStarted
from tuner.search.sampling.base import LayoutSampler
from tuner.spec.units import counted
from tuner.store.study import Study

_TICK_S = 0.2
_NAMED = 5  # of the layouts that a budget leaves untried


@dataclass(frozen=True)
class Proposal:
    """The next trial to start: its phase, and the layouts to choose from."""

    layouts: Sequence[Layout]  # the sampler picks one
    phase: Phase
    wanted: int = 1  # the trials that could start now, this one among them
    terms: Terms = field(default_factory=Terms)


@dataclass(frozen=True)
class SearchEnd:
    """Why a search ended, and which layouts were left."""

    reason: str
    candidates: Candidates
    is_cut_short: bool = False  # by a limit in time
    is_a_failure: bool = False  # so the study is not over
    untried: Sequence[Layout] = ()  # for lack of budget, the most promising first


@dataclass(frozen=True)
class Search:
    """The loop that runs a study.

    `budget` is the most search trials in the study, and `at_once` the most that run together.
    """

    study: Study
    pool: CandidatePool
    sampler: LayoutSampler
    budget: int
    min_gain: float = 0  # 0 tries new layouts until the budget is spent
    # None where a time cannot be measured again, as in a table.
    ranking_of: Callable[[Sequence[Trial]], Ranking] | None = None
    time_budget: TimeBudget | None = None
    baseline: Layout | None = None  # without the knobs that have no effect in it
    at_once: int = 1
    first_failures: int | None = None  # it gives up after these, if no trial has run
    neighbours: Neighbours | None = None  # among whose switches are the levers

    def run(self, dispatcher: Dispatcher, emit: Listener) -> SearchEnd:
        """Starts and records trials until none is worth starting or a limit is reached."""
        ended, told = list[Trial](), set[str]()
        with RunningTrials(self.study, dispatcher, emit) as running:
            while True:
                reason = self._reason_to_give_up(ended)
                action = self._giving_up(reason) if reason else self.next_proposal()
                if isinstance(action, SearchEnd) and not running:
                    return self.record(action)
                has_waited = False
                while not (just_ended := running.collect(_TICK_S if has_waited else 0)):
                    if limit := self.time_budget and self.time_budget.used_up():
                        return self.record(self.cut_short(limit))
                    if isinstance(action, Proposal) and self._has_room(action, running, dispatcher):
                        if not has_waited:  # else it is stale, and is made anew
                            self._start(action, running)
                            just_ended = running.collect(0)
                        break
                    has_waited = True
                ended += just_ended
                self._tell_of_holds(just_ended, told, emit)

    def next_proposal(self) -> Proposal | SearchEnd:
        """Returns the next trial to start, or the reason to end.

        It follows from the trials and the time alone, so an interruption changes nothing.
        """
        trials = self.study.trials()
        ranking = self.ranking_of and self.ranking_of(trials)
        left, rule = self._candidates(trials, ranking), self._rule(trials, ranking)
        same = ranking and ranking.same_job
        levers = levers_for(ranking, self.neighbours) if ranking and self.neighbours else {}
        taught = ranking.for_the_sampler() if ranking else trials
        new = self._new_layout(left, {} if left.urgent else levers, taught, rule)
        # A repeat runs alone, so it waits. A study that has ended stays so, but for new layouts.
        ended, is_busy = self.study.ending, any(trial.result is None for trial in trials)
        may_repeat = not (is_busy or (ended and not ended.is_cut_short))
        repeat, floor = rule.repeat() if may_repeat else None, same and same.floor_run
        if floor and not is_busy and not self._lacks(rule.whole_s(floor)):
            due: Layout | None = floor
        elif isinstance(new, SearchEnd):
            if not (due := rule.owed[0] if rule.owed else repeat and repeat[0]):
                return new
            if limit := self._lacks(rule.whole_s(due)):
                return replace(new, reason=limit, is_cut_short=True)
        elif repeat and repeat[1].rate > new[1].rate and not self._lacks(repeat[1].seconds):
            due = repeat[0]
        else:
            checks = same.checks() if same else Checks()
            return replace(new[0], terms=replace(new[0].terms, checks=checks))
        assert ranking is not None
        layout = next(each.layout for each in ranking.ranked if each.key == due)
        terms = Terms(rule, "confirm", self._left_s, checks=ranking.same_job.checks(due))
        return Proposal((layout,), "confirm", terms=terms)

    def cut_short(self, limit: str) -> SearchEnd:
        """The end of a study that a limit in time has stopped."""
        trials = self.study.trials()
        left = self._candidates(trials, self.ranking_of and self.ranking_of(trials))
        return SearchEnd(limit, left, is_cut_short=True, untried=self._likeliest(left, trials))

    def record(self, end: SearchEnd) -> SearchEnd:
        """Stores why the study has stopped and who has won, and returns the former."""
        ending = Ending(end.reason, end.is_cut_short, len(end.untried), (*end.untried[:_NAMED],))
        ranking = self.ranking_of and self.ranking_of(self.study.trials())
        if ranking and ranking.standing:
            winner = ranking.standing.winner.trial.number
            ending = replace(ending, winner=winner, criteria=ranking.job.spec.criteria)
        self.study.end(None if end.is_a_failure else ending)
        return end

    def try_one(self, proposal: Proposal, dispatcher: Dispatcher, emit: Listener) -> None:
        """Runs one trial of this proposal to its end, whatever the budget says.

        It does not wait for devices, so the dispatcher must have room.
        """
        with RunningTrials(self.study, dispatcher, emit) as running:
            self._start(proposal, running)
            while not running.collect(_TICK_S):
                pass

    def _has_room(self, proposal: Proposal, running: RunningTrials, dispatcher: Dispatcher) -> bool:
        """True if `at_once` and the cluster both allow one more trial. Finalists run alone."""
        slots = (self.at_once if proposal.phase == "search" else 1) - len(running)
        return slots > 0 and dispatcher.has_room(proposal.phase, min(slots, proposal.wanted))

    def _start(self, proposal: Proposal, running: RunningTrials) -> None:
        """Has the sampler pick one of the proposal's layouts, and records and starts its trial."""
        earlier = self.study.trials()
        ranking = self.ranking_of and self.ranking_of(earlier)
        self.sampler.offer(proposal.layouts, ranking.for_the_sampler() if ranking else earlier)
        trial = self.study.begin(self.sampler, self.sampler.coding, proposal.phase)
        repeats = sum(each.phase == "confirm" for each in earlier)
        place = 1 + (budget_spent(earlier) if proposal.phase == "search" else repeats)
        running.start(TrialStarted(trial, place, self.budget, proposal.terms))

    def _candidates(self, trials: Sequence[Trial], ranking: Ranking | None) -> Candidates:
        """The layouts that are left, without those that change a held knob."""
        left = self.pool.candidates(trials)
        if not (ranking and ranking.same_job.holds):
            return left
        free = partial(filterfalse, ranking.same_job.is_held)
        return replace(left, urgent=tuple(free(left.urgent)), untried=tuple(free(left.untried)))

    def _tell_of_holds(self, ended: Sequence[Trial], told: set[str], emit: Listener) -> None:
        """Announces each hold that these trials have brought, and adds it to `told`."""
        if self.ranking_of and any(trial.fingerprint for trial in ended):
            for text in map(on_a_hold, self.ranking_of(self.study.trials()).same_job.holds):
                if text not in told:
                    told.add(text)
                    emit(text)

    def _giving_up(self, reason: str) -> SearchEnd:
        return SearchEnd(reason, self.pool.candidates(self.study.trials()), is_a_failure=True)

    def _reason_to_give_up(self, ended: Sequence[Trial]) -> str | None:
        """Says why failures end this run, if they do. The user may fix something and resume.

        `ended` are the trials of this run only.
        """
        if any(trial.outcome is Outcome.USER_ERROR for trial in ended):
            return "no layout can run until that error is fixed"
        failures = sum(t.state == "failed" and not t.is_void for t in ended)
        is_hopeless = self.first_failures is not None and failures >= self.first_failures
        if is_hopeless and not any(trial.measurement for trial in self.study.trials()):
            return f"{failures} trials have failed and none has run, so the fault may be in all"
        return None

    @property
    def _left_s(self) -> float:
        return self.time_budget.left_s if self.time_budget else math.inf

    def _lacks(self, seconds: float) -> str | None:
        return self.time_budget.lacks(seconds) if self.time_budget else None

    def _rule(self, trials: Sequence[Trial], ranking: Ranking | None) -> Rule:
        if ranking is None:
            return Rule(price=Price(len(trials), self.min_gain))
        if budget := self.time_budget:
            return ranking.rule(budget.meter.read().wall_s, budget.cold_start_s)
        return ranking.rule(sum(trial.result.wall_s or 0 for trial in trials if trial.result))

    def _likeliest(self, left: Candidates, trials: Sequence[Trial]) -> list[Layout]:
        """The layouts that have no result yet, the most promising first."""
        if left.untried:
            self.sampler.offer(left.untried, trials)
        return [*left.urgent, *(self.sampler.likeliest() if left.untried else ())]

    def _new_layout(
        self, left: Candidates, levers: Mapping[Layout, float], trials: Sequence[Trial], rule: Rule
    ) -> tuple[Proposal, Option] | SearchEnd:
        """The trial of a new layout, with what it promises, or why there is to be none.

        Levers come first, each with its finding's gain. Layouts that are slow to start come once
        no other is worth a trial, and last those that can only be offered to the user.
        """
        exhausted = SearchEnd("every layout has been tried or ruled out", left)
        if not (left.next or levers):
            return exhausted
        if (room := self.budget - budget_spent(trials)) <= 0:
            spent = f"the budget of {counted(self.budget, 'trial')} is spent"
            return SearchEnd(spent, left, untried=self._likeliest(left, trials))
        leader, ends = next(iter(rule.contenders), None), list[SearchEnd]()
        slow = [x for x in left.next if x.own and added_start_s(x, leader)] if rule.runs else []
        cheap = [x for x in left.next if not added_start_s(x, leader)] if slow else left.next
        offers = [[x] for x in levers if x[BF16] and not (leader and leader[BF16])]
        first = [[x] for x in levers if [x] not in offers]
        for layouts in filter(None, (*first, cheap, slow, *offers)):
            self.sampler.offer(layouts, trials)
            layout, gain, steps_s = self.sampler.prospect()
            added_s = added_start_s(layout, leader)
            option = Option(
                levers.get(layout, gain), rule.start_s(is_whole=False) + added_s + steps_s or 1
            )
            # The user's own layout, and a second try, run whatever they promise.
            if left.urgent or not self.min_gain:
                option = option._replace(gain=math.inf)
            elif reason := self.sampler.reason_to_stop() or rule.price.refuses(option, added_s):
                ends.append(SearchEnd(reason, left))
                continue
            wanted = min(len(left.urgent) + len(left.untried) or 1, room)
            # The baseline is the user's job, and a lone layout should need no second launch.
            is_whole = layout.effective() == self.baseline or (wanted == 1 and not rule.runs)
            terms = rule.terms(option, self._left_s, is_whole or needs_whole_steps(trials), added_s)
            if terms is None:
                return self.cut_short(self._lacks(math.inf) or "")
            return Proposal(layouts, "search", wanted, terms), option
        return ends[len(first)] if left.next else exhausted
