"""Rounds of rehearsals in a study: one at its opening, and more before picks that may not fit.

A round holds one trial's devices for about one trial's time, and checks a layout on each. It is
expected to pay if at least one of its layouts should turn out too large.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING

from tuner.dispatch.base import OnStep
from tuner.dispatch.gang import Gang
from tuner.knobs.layout import Layout
from tuner.measure.rule import Terms
from tuner.records import Outcome, Phase, Result, Trial
from tuner.rehearsal.launches import fullest_ranks, rehearsing, why_not
from tuner.rehearsal.running import DevicesLostError, rehearse
from tuner.search.loop import Search
from tuner.search.running import BETWEEN_TRIALS, Listener, Stage
from tuner.search.sampling.guided import Guided
from tuner.spec.job import Job
from tuner.store.folder import StudyFolder
from tuner.store.rehearsals import Rehearsal, read_rehearsals, write_rehearsals

if TYPE_CHECKING:
    from tuner.dispatch.ray.dispatcher import RayDispatcher

# After the opening, a pick that is this likely to fit gets its trial at once.
_SURE, _SURE_IF_ASKED = 0.9, 0.99
_HOPELESS = 0.01  # where the best pick has less, only trials can end the search


def recall(search: Search, rehearsals: Sequence[Rehearsal]) -> None:
    """Has the search take in all of a study's rehearsals so far."""
    if isinstance(search.sampler, Guided):
        search.pool.too_large = search.sampler.learn_from(rehearsals)


class RehearsingDispatcher:
    """Passes trials on to `dispatcher`, but first spends its devices on any round that is due."""

    def __init__(
        self,
        dispatcher: "RayDispatcher",
        search: Search,
        job: Job,
        folder: StudyFolder,
        emit: Listener,
    ) -> None:
        self._dispatcher, self._search, self._job = dispatcher, search, job
        self._folder, self._emit, self._how = folder, emit, rehearsing(job.spec)
        self._done = list(read_rehearsals(folder))
        self._round: Future[list[Rehearsal]] | None = None
        self._is_asked = job.spec.trial.rehearse is True
        self._rounds_left = job.spec.budget.trials if self._may_rehearse() else 0

    def has_room(self, phase: Phase, wanted: int) -> bool:
        """False while a round runs, and once more after it, as the proposal is then stale."""
        if self._round:
            if self._round.done():
                ended, self._round = self._round, None
                self._record(ended)
                self._emit(BETWEEN_TRIALS)
            return False
        if not self._dispatcher.has_room(phase, wanted):
            return False
        if phase == "search" and self._rounds_left and (layouts := self._due()):
            self._rounds_left -= 1
            self._emit(f"Rehearsing {len(layouts)} of the layouts, with one rank on each device")
            self._emit(Stage("rehearsing"))
            self._round = self._dispatcher.lend(partial(self._run, layouts))
        return self._round is None

    def start(self, trial: Trial, terms: Terms, on_step: OnStep) -> Future[Result]:
        """Starts a trial, once `has_room` has returned True."""
        return self._dispatcher.start(trial, terms, on_step)

    def interrupt(self) -> None:
        """Makes every running trial and round end soon."""
        self._dispatcher.interrupt()

    def _may_rehearse(self) -> bool:
        """False if no round can be due. A user who asked for them is told why."""
        job, spec = self._job, self._job.spec
        reason = why_not(spec)
        if job.gpus == 1:
            reason = "on one device, a rehearsal costs as much as the trial"
        elif not isinstance(self._search.sampler, Guided):
            reason = "only the guided sampler learns from rehearsals"
        if reason and self._is_asked:
            self._emit(f"Not rehearsing: {reason}")
        if reason or spec.trial.rehearse is False:
            return False
        has_only_failed = self._done and all(each.outcome == "failed" for each in self._done)
        may_pay = self._how.is_trusted and job.usable_mib() and not has_only_failed
        return self._is_asked or bool(may_pay)

    def _due(self) -> list[Layout]:
        """The layouts of the round to run before the next trial; none if it should start now."""
        search, job, sampler = self._search, self._job, self._search.sampler
        assert isinstance(sampler, Guided)
        trials = search.study.trials()
        is_opening = not trials and all(each.outcome == "failed" for each in self._done)
        left = search.pool.candidates(trials)
        if is_opening and left.untried:
            sampler.offer(left.untried, trials)
        elif left.urgent or not (left.untried and self._how.is_trusted):
            return []  # the user's own layout, and a second try, run whatever a rehearsal says
        prospects = sampler.prospects()
        seen = {each.layout for each in self._done if each.outcome != "failed" or not is_opening}

        def is_open(layout: Layout) -> bool:
            return layout not in seen and not self._how.why_not(layout)

        pick, chance = prospects[0]
        if chance < _HOPELESS and not (is_opening and self._is_asked):
            return []
        # If a trial ran out of memory in spite of rehearsals, the chances are not to be trusted.
        was_wrong = bool(self._done) and any(t.outcome is Outcome.OOM_DEVICE for t in trials)
        is_in_doubt = was_wrong or chance < (_SURE_IF_ASKED if self._is_asked else _SURE)
        if not (is_opening or (is_in_doubt and is_open(pick))):
            return []
        chosen, free, failures = list[Layout](), job.gpus, 0.0
        for layout, chance in prospects:
            if free and is_open(layout) and (ranks := len(fullest_ranks(job, layout))) <= free:
                chosen.append(layout)
                free, failures = free - ranks, failures + 1 - chance
        return chosen if self._is_asked or was_wrong or failures >= 1 else []

    def _run(self, layouts: Sequence[Layout], gang: Gang) -> list[Rehearsal]:
        """Runs a round, in the gang's thread."""
        folders = {x: self._folder.rehearsal(n) for n, x in enumerate(layouts, len(self._done))}
        for folder in folders.values():
            folder.mkdir(parents=True, exist_ok=True)
        rehearsals = rehearse(self._job, layouts, gang, folders)
        if any(each.outcome == "oom" for each in rehearsals) and (trouble := gang.trouble()):
            raise DevicesLostError(str(trouble))
        return rehearsals

    def _record(self, ended: Future[list[Rehearsal]]) -> None:
        """Stores and reports a round. After one that taught nothing, this run starts no other."""
        try:
            rehearsals = ended.result()
        except DevicesLostError as error:
            self._emit(f"    the rehearsals have shown nothing: {error}")
            rehearsals = []
        for number, each in enumerate(rehearsals, len(self._done)):
            logs = f". See {self._folder.rehearsal(number)}" * (each.outcome == "failed")
            self._emit(f"    rehearsal {number}: {each.layout}: {each}{logs}")
        if all(each.outcome == "failed" for each in rehearsals):
            self._rounds_left = 0
            self._emit("Going on without rehearsals")
        self._done += rehearsals
        write_rehearsals(self._folder, self._done)
        recall(self._search, self._done)
