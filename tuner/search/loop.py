"""The search loop: propose a trial, dispatch it, record its result.

The `search` phase tries new layouts. The final, or `confirm` phase, then measures the best few, the
finalists, again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tuner.dispatch.base import Dispatcher
from tuner.knobs.layout import Layout
from tuner.records import Outcome, Phase, StopHints, Trial
from tuner.results.ranking import Ranking
from tuner.search.base import LayoutSampler
from tuner.search.budget import TimeBudget
from tuner.search.candidates import CandidatePool, Candidates, budget_spent
from tuner.search.running import Listener, RunningTrials, TrialStarted
from tuner.store.study import Study

_TICK_S = 0.2


@dataclass(frozen=True)
class Proposal:
    """The next trial to start: its phase, and the layouts to choose from."""

    layouts: Sequence[Layout]  # the sampler picks one
    phase: Phase
    wanted: int = 1  # the trials that could start now, this one among them


@dataclass(frozen=True)
class SearchEnd:
    """Why a search ended, and which layouts were left."""

    reason: str
    candidates: Candidates
    is_cut_short: bool = False  # by a limit in time


@dataclass(frozen=True)
class Search:
    """The loop that runs a study's search and then its final.

    `budget` is the most search trials in the study, and `at_once` the most that run together.
    """

    study: Study
    pool: CandidatePool
    sampler: LayoutSampler
    budget: int
    # None where a time cannot be measured again, as in a table.
    ranking_of: Callable[[Sequence[Trial]], Ranking] | None = None
    time_budget: TimeBudget | None = None
    at_once: int = 1
    first_failures: int | None = None  # it gives up after these, if no trial has run

    def run(self, dispatcher: Dispatcher, emit: Listener) -> SearchEnd:
        """Starts and records trials until none is worth starting or a limit is reached."""
        ended: list[Trial] = []
        with RunningTrials(self.study, dispatcher, emit) as running:
            while True:
                reason = self._reason_to_give_up(ended)
                action = self._ending(reason) if reason else self.next_proposal()
                if isinstance(action, SearchEnd) and not running:
                    return action
                has_waited = False
                while not (just_ended := running.collect(_TICK_S if has_waited else 0)):
                    if limit := self.time_budget and self.time_budget.used_up():
                        return self._ending(limit, is_cut_short=True)
                    if isinstance(action, Proposal) and self._has_room(action, running, dispatcher):
                        if not has_waited:  # else it is stale, and is made anew
                            self._start(action, running)
                            just_ended = running.collect(0)
                        break
                    has_waited = True
                ended += just_ended

    def next_proposal(self) -> Proposal | SearchEnd:
        """Returns the next trial to start, or the reason to end.

        It follows from the trials and the time alone, so an interruption changes nothing.
        """
        trials = self.study.trials()
        left = self.pool.candidates(trials)
        ranking = self.ranking_of and self.ranking_of(trials)
        time_budget = self.time_budget if ranking else None
        reason = self._reason_to_stop(left, ranking.for_the_stop() if ranking else trials)
        steps_s = 0.0
        if reason is None and time_budget and ranking:
            steps_s = self.sampler.expected_steps_s()
            reason = time_budget.closes_search(ranking, steps_s)
        if reason is None:
            wanted = min(len(left.urgent) + len(left.untried), self.budget - budget_spent(trials))
            proposal = Proposal(left.next, "search", wanted)
        elif due := ranking and ranking.final.due:
            proposal = Proposal((due,), "confirm")
        else:
            return SearchEnd(reason, left)
        if time_budget and ranking:
            limit = time_budget.refuses(ranking, proposal.phase, proposal.layouts[0], steps_s)
            return SearchEnd(limit, left, is_cut_short=True) if limit else proposal
        return proposal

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
        if self.ranking_of and ranking and proposal.phase == "confirm":
            # A race drops finalists, so the total is that of the final as it opened.
            opening = self.ranking_of([each for each in earlier if each.phase == "search"]).final
            most = max(opening.most, ranking.final.most)
            started = TrialStarted(trial, ranking.final.done + 1, most)
        else:
            started = TrialStarted(trial, budget_spent(earlier) + 1, self.budget)
        running.start(started, ranking.hints(proposal.phase) if ranking else StopHints())

    def _ending(self, reason: str, *, is_cut_short: bool = False) -> SearchEnd:
        return SearchEnd(reason, self.pool.candidates(self.study.trials()), is_cut_short)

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

    def _reason_to_stop(self, left: Candidates, trials: Sequence[Trial]) -> str | None:
        """Says why the search phase is over, if it is. If not, `left.next` is now on offer.

        The sampler may not stop it while a layout is urgent: due to go first, or to be retried.
        """
        if not left.next:
            return "every layout has been tried or ruled out"
        if budget_spent(trials) >= self.budget:
            return f"the budget of {self.budget} trials is spent"
        self.sampler.offer(left.next, trials)
        return None if left.urgent else self.sampler.reason_to_stop()
