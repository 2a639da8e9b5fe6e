"""A study's trials, ranked.

The search tries many layouts. The final then measures the fastest few again at the full batch, and
its verdict names the winner.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from tuner.knobs.layout import Layout
from tuner.records import Outcome, Phase, Result, StopHints, Trial, needs_whole_steps
from tuner.results.final import Final, contenders
from tuner.results.layout_results import LayoutResult, layout_results_of
from tuner.results.loss_check import LossCheck, check_losses
from tuner.results.race import Entry
from tuner.results.screening import log_speed
from tuner.results.verdict import Verdict, verdict_of
from tuner.space.enumeration import baseline_of
from tuner.spec.job import Job
from tuner.store.folder import StudyFolder
from tuner.store.study import read_trials
from tuner.trainers.registry import problem_of_job


@dataclass(frozen=True)
class Ranking:
    """All that follows from a job's trials: the order of layouts, the final and the winner."""

    job: Job
    trials: tuple[Trial, ...]

    @cached_property
    def baseline(self) -> Layout | None:
        """The user's present layout, with knobs that have no effect at their defaults, or None."""
        layout = baseline_of(problem_of_job(self.job))
        return layout and layout.effective()

    @cached_property
    def losses(self) -> LossCheck:
        """The loss check over all trials."""
        if not self.job.spec.final.check_loss:
            return LossCheck(is_off=True)
        return check_losses(self.trials, self.baseline)

    @cached_property
    def ranked(self) -> list[LayoutResult]:
        """The layouts that ran in the search, fastest first."""
        return layout_results_of(self.job, self.trials, self.baseline, self.losses)

    @cached_property
    def final(self) -> Final:
        """The finalists and their runs so far."""
        return Final.of(self.ranked, self.job.spec.final, self._has_warmed_up_late)

    @cached_property
    def verdict(self) -> Verdict | None:
        """The result of the final, or None until it has a winner."""
        # One log format serves all trials, and a time such as 0.10 may be printed as 0.1.
        resolutions = (t.measurement.resolution_s for t in self.trials if t.measurement)
        return verdict_of(self.final, min(resolutions, default=0))

    @property
    def leader(self) -> LayoutResult | None:
        """The fastest layout of the search that may win. Its speed may be extrapolated."""
        return next(iter(contenders(self.ranked)), None)

    def hints(self, phase: Phase) -> StopHints:
        """What lets the next trial stop early: a speed to beat, and whether warm-up may run late.

        Only a search trial gets a speed to beat, and only from a leader with memory to spare.
        """
        leader = self.leader if phase == "search" else None
        to_beat = leader.measurement.sustained_per_s if leader and leader.has_headroom else None
        has_run = any(trial.measurement for trial in self.trials)
        may_warm_up_late = not has_run or self._has_warmed_up_late
        return StopHints(to_beat, may_warm_up_late, has_run, needs_whole_steps(self.trials))

    @cached_property
    def _has_warmed_up_late(self) -> bool:
        """True if some trial's steps were still much slower after its fixed warm-up."""
        return any(t.measurement and t.measurement.has_warmed_up_late for t in self.trials)

    @cached_property
    def best(self) -> Trial | None:
        """The winner; until there is one, the fastest trial that ran the full batch."""
        if self.verdict:
            return self.verdict.winner.trial
        measured = [
            trial
            for layout_result in contenders(self.ranked)
            for trial in (layout_result.trial, *layout_result.repeats)
            if trial.measurement and trial.measurement.source == "measured"
        ]
        return max(measured, key=log_speed, default=None)

    def for_the_sampler(self) -> list[Trial]:
        """The trials as the search's sampler should learn from them.

        Those of a layout that cannot win, for its loss or its climbing memory, become failures.
        """
        allowed = {each.layout.effective() for each in contenders(self.ranked)}
        suspect = (each for each in self.ranked if each.fault or each.is_memory_climbing)
        barred = {each.layout.effective() for each in suspect} - allowed
        return [
            replace(trial, result=Result(Outcome.NUMERIC))
            if barred and trial.measurement and trial.layout.effective() in barred
            else trial
            for trial in self.trials
        ]

    def for_the_stop(self) -> list[Trial]:
        """The trials that decide whether the search goes on.

        A run of the final that only confirms its search trial is no reason to reopen the search,
        which would cost the final its runs so far.
        """
        no_news = {
            run.number
            for each in self.ranked
            for run in each.repeats
            if run.measurement and Entry(each.trial, run, can_win=True).is_confirmed
        }
        return [t for t in self.for_the_sampler() if not (t.measurement and t.number in no_news)]

    def figures_of(self, trial: Trial) -> str:
        """A trial's speed and memory as text. The winner's cover its counted runs in the final."""
        winner = self.verdict and self.verdict.winner
        return str(winner if winner and winner.trial == trial else trial.measurement)


def read_ranking(folder: StudyFolder) -> Ranking:
    """Opens a stored study and ranks its trials."""
    return Ranking(folder.read_job(), tuple(read_trials(folder)))
