"""Propose, dispatch, record."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tuner.dispatch.base import Dispatcher
from tuner.logs.readings import Step
from tuner.records import INTERRUPTED, Outcome, Phase, Trial
from tuner.results.standings import Standings
from tuner.search.base import LayoutSampler
from tuner.search.candidates import Candidates, Pool, budget_spent
from tuner.space.layout import Layout
from tuner.store.study import Study

_FIRST_FAILURES = 3


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class TrialStarted:
    trial: Trial
    place: int  # in its phase, from 1
    budget: int


@dataclass(frozen=True)
class TrialEnded:
    trial: Trial


Event = Notice | TrialStarted | Step | TrialEnded
Listener = Callable[[Event], None]


@dataclass(frozen=True)
class Move:
    layouts: Sequence[Layout]  # the sampler picks one
    phase: Phase


@dataclass(frozen=True)
class Ending:
    reason: str
    candidates: Candidates


@dataclass(frozen=True)
class Search:
    study: Study
    pool: Pool
    sampler: LayoutSampler
    budget: int
    # None where a time cannot be measured again, as in a table.
    standings_of: Callable[[Sequence[Trial]], Standings] | None = None

    def run(self, dispatcher: Dispatcher, emit: Listener) -> Ending:
        failures = 0
        while isinstance(move := self.next_move(), Move):
            trial = self.try_one(move.layouts, move.phase, dispatcher, emit)
            failures += trial.state == "failed"
            if reason := self._reason_to_give_up(trial, failures):
                return Ending(reason, self.pool.candidates(self.study.trials()))
        return move

    def _reason_to_give_up(self, last: Trial, failures: int) -> str | None:
        """For now: the user may mend something and resume."""
        if last.outcome is Outcome.USER_ERROR:
            return "no layout can run until that error is mended"
        is_hopeless = self.standings_of is not None and failures >= _FIRST_FAILURES
        if is_hopeless and not any(trial.measurement for trial in self.study.trials()):
            return f"{failures} trials have failed and none has run, so the fault may be in all"
        return None

    def next_move(self) -> Move | Ending:
        """It follows from the trials alone, so a study goes on the same after any interruption."""
        trials = self.study.trials()
        left = self.pool.candidates(trials)
        reason = self._reason_to_stop(left, trials)
        if reason is None:
            return Move(left.next, "search")
        due = self.standings_of and self.standings_of(trials).final.due
        return Move((due,), "confirm") if due else Ending(reason, left)

    def try_one(
        self, layouts: Sequence[Layout], phase: Phase, dispatcher: Dispatcher, emit: Listener
    ) -> Trial:
        earlier = self.study.trials()
        self.sampler.offer(layouts, earlier)
        trial = self.study.begin(self.sampler, self.sampler.coding, phase)
        result = INTERRUPTED
        try:
            standings = self.standings_of and self.standings_of(earlier)
            if standings and phase == "confirm":
                emit(TrialStarted(trial, standings.final.done + 1, standings.final.planned))
            else:
                emit(TrialStarted(trial, budget_spent(earlier) + 1, self.budget))
            to_beat = standings.to_beat if standings and phase == "search" else None
            result = dispatcher.run(trial, to_beat, emit)
        finally:
            self.study.finish(trial.number, result)
        trial = replace(trial, result=result)
        emit(TrialEnded(trial))
        return trial

    def _reason_to_stop(self, left: Candidates, trials: Sequence[Trial]) -> str | None:
        if not left.next:
            return "every layout has been tried or ruled out"
        if budget_spent(trials) >= self.budget:
            return f"the budget of {self.budget} trials is spent"
        if left.urgent:
            return None
        self.sampler.offer(left.untried, trials)
        return self.sampler.reason_to_stop()
