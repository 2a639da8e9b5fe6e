"""Propose, dispatch, record."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tuner.dispatch.base import Dispatcher
from tuner.records import INTERRUPTED, Outcome, Trial
from tuner.search.base import LayoutSampler
from tuner.search.candidates import Candidates, budget_spent, candidates
from tuner.space.layout import Layout
from tuner.spec.schema import Spec
from tuner.store.study import Study
from tuner.trainers.base import Step


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class TrialStarted:
    trial: Trial
    place: int  # in the budget, from 1
    budget: int


@dataclass(frozen=True)
class TrialEnded:
    trial: Trial


Event = Notice | TrialStarted | Step | TrialEnded
Listener = Callable[[Event], None]


@dataclass(frozen=True)
class Ending:
    reason: str
    candidates: Candidates


@dataclass(frozen=True)
class Search:
    study: Study
    spec: Spec
    space: Sequence[Layout]

    def ending(self) -> Ending | None:
        """Why there is nothing more to try, if that is so."""
        left = self._candidates()
        if not left.next:
            return Ending("every layout has been tried or ruled out", left)
        if budget_spent(self.study.trials()) >= self.spec.budget.trials:
            return Ending(f"the budget of {self.spec.budget.trials} trials is spent", left)
        return None

    def run(self, sampler: LayoutSampler, dispatcher: Dispatcher, emit: Listener) -> Ending:
        while (ending := self.ending()) is None:
            trial = self._run_trial(sampler, dispatcher, emit)
            if trial.outcome is Outcome.USER_ERROR:
                return Ending("no layout can run until that error is mended", self._candidates())
        return ending

    def _run_trial(self, sampler: LayoutSampler, dispatcher: Dispatcher, emit: Listener) -> Trial:
        study = self.study
        sampler.offer(self._candidates().next)
        trial = study.begin(sampler, sampler.distributions)
        result = INTERRUPTED
        try:
            emit(TrialStarted(trial, budget_spent(study.trials()), self.spec.budget.trials))
            result = dispatcher.run(trial.layout, study.folder.trial(trial.number), emit)
        finally:
            study.finish(trial.number, result)
        trial = replace(trial, result=result)
        emit(TrialEnded(trial))
        return trial

    def _candidates(self) -> Candidates:
        return candidates(self.space, self.study.trials(), self.spec.model.layers)
