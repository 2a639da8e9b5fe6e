"""Propose, dispatch, record."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tuner.dispatch.base import Dispatcher
from tuner.knobs.layout import Layout
from tuner.records import Hints, Outcome, Phase, Trial
from tuner.results.ranking import Standings
from tuner.search.base import LayoutSampler
from tuner.search.budget import Allowance
from tuner.search.candidates import Candidates, Pool, budget_spent
from tuner.search.running import Listener, Running, TrialStarted
from tuner.store.study import Study

_TICK_S = 0.2


@dataclass(frozen=True)
class Move:
    layouts: Sequence[Layout]  # the sampler picks one
    phase: Phase
    wanted: int = 1  # the trials that could start now, this one among them


@dataclass(frozen=True)
class Ending:
    reason: str
    candidates: Candidates
    is_cut_short: bool = False  # by a limit in time


@dataclass(frozen=True)
class Search:
    study: Study
    pool: Pool
    sampler: LayoutSampler
    budget: int
    # None where a time cannot be measured again, as in a table.
    standings_of: Callable[[Sequence[Trial]], Standings] | None = None
    allowance: Allowance | None = None
    at_once: int = 1
    first_failures: int | None = None  # it gives up after these, if no trial has run

    def run(self, dispatcher: Dispatcher, emit: Listener) -> Ending:
        ended: list[Trial] = []
        with Running(self.study, dispatcher, emit) as running:
            while True:
                reason = self._reason_to_give_up(ended)
                move = self._ending(reason) if reason else self.next_move()
                if isinstance(move, Ending) and not running:
                    return move
                has_waited = False
                while not (just_ended := running.collect(_TICK_S if has_waited else 0)):
                    if limit := self.allowance and self.allowance.used_up():
                        return self._ending(limit, is_cut_short=True)
                    if isinstance(move, Move) and self._has_room(move, running, dispatcher):
                        if not has_waited:  # else the move is weighed again
                            self._start(move, running)
                            just_ended = running.collect(0)
                        break
                    has_waited = True
                ended += just_ended

    def next_move(self) -> Move | Ending:
        """It follows from the trials and the time alone, so an interruption changes nothing."""
        trials = self.study.trials()
        left = self.pool.candidates(trials)
        standings = self.standings_of and self.standings_of(trials)
        allowance = self.allowance if standings else None
        reason = self._reason_to_stop(left, standings.for_the_sampler() if standings else trials)
        steps_s = 0.0
        if reason is None and allowance and standings:
            steps_s = self.sampler.expected_steps_s()
            reason = allowance.closes_search(standings, steps_s)
        if reason is None:
            offered = len(left.urgent) + len(left.untried)
            move = Move(left.next, "search", min(offered, self.budget - budget_spent(trials)))
        elif due := standings and standings.final.due:
            move = Move((due,), "confirm")
        else:
            return Ending(reason, left)
        if allowance and standings:
            limit = allowance.refuses(standings, move.phase, move.layouts[0], steps_s)
            return Ending(limit, left, is_cut_short=True) if limit else move
        return move

    def try_one(self, move: Move, dispatcher: Dispatcher, emit: Listener) -> None:
        with Running(self.study, dispatcher, emit) as running:
            self._start(move, running)
            while not running.collect(_TICK_S):
                pass

    def _has_room(self, move: Move, running: Running, dispatcher: Dispatcher) -> bool:
        seats = (self.at_once if move.phase == "search" else 1) - len(running)
        return seats > 0 and dispatcher.has_room(move.phase, min(seats, move.wanted))

    def _start(self, move: Move, running: Running) -> None:
        earlier = self.study.trials()
        standings = self.standings_of and self.standings_of(earlier)
        self.sampler.offer(move.layouts, standings.for_the_sampler() if standings else earlier)
        trial = self.study.begin(self.sampler, self.sampler.coding, move.phase)
        if standings and move.phase == "confirm":
            final = standings.final
            running.start(
                TrialStarted(trial, final.done + 1, final.planned), standings.hints(move.phase)
            )
        else:
            started = TrialStarted(trial, budget_spent(earlier) + 1, self.budget)
            running.start(started, standings.hints(move.phase) if standings else Hints())

    def _ending(self, reason: str, *, is_cut_short: bool = False) -> Ending:
        return Ending(reason, self.pool.candidates(self.study.trials()), is_cut_short)

    def _reason_to_give_up(self, ended: Sequence[Trial]) -> str | None:
        """For now: the user may mend something and resume. `ended` are this run's."""
        if any(trial.outcome is Outcome.USER_ERROR for trial in ended):
            return "no layout can run until that error is mended"
        failures = sum(t.state == "failed" and not t.is_void for t in ended)
        is_hopeless = self.first_failures is not None and failures >= self.first_failures
        if is_hopeless and not any(trial.measurement for trial in self.study.trials()):
            return f"{failures} trials have failed and none has run, so the fault may be in all"
        return None

    def _reason_to_stop(self, left: Candidates, trials: Sequence[Trial]) -> str | None:
        if not left.next:
            return "every layout has been tried or ruled out"
        if budget_spent(trials) >= self.budget:
            return f"the budget of {self.budget} trials is spent"
        self.sampler.offer(left.next, trials)
        return None if left.urgent else self.sampler.reason_to_stop()
