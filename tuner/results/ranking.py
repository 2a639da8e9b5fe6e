"""A study's trials, ranked. The baseline is the user's present layout."""

import math
import statistics
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

from tuner.adapters.registry import problem_of_job
from tuner.knobs.layout import Layout
from tuner.measure.rule import Price, Rule
from tuner.measure.speeds import Run, Speeds
from tuner.records import Ending, Measurement, Outcome, Result, StepProfile, Trial
from tuner.results.layout_results import LayoutResult, contenders, layout_results_of
from tuner.results.loss_check import LossCheck, check_losses
from tuner.results.same_job import SameJob
from tuner.results.verdict import Verdict, verdict_of
from tuner.space.enumeration import baseline_of
from tuner.spec.job import Job
from tuner.store.folder import StudyFolder
from tuner.store.study import read_study


@dataclass(frozen=True)
class Ranking:
    """All that follows from a job's trials: each layout's speed, their order and the winner."""

    job: Job
    trials: tuple[Trial, ...]
    ending: Ending | None = None  # None while the study is not over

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
    def same_job(self) -> SameJob:
        """Which layouts train the same job."""
        spec = self.job.spec
        is_fixed = self.baseline and spec.knobs.mbs == (self.baseline.mbs,)  # so it needs no hold
        allow = (*spec.allow, "mbs") if is_fixed else spec.allow
        return SameJob(self.trials, self.baseline, self.losses, allow)

    @cached_property
    def runs(self) -> list[Run]:
        """The trials that were timed."""
        return [Run.of(trial) for trial in self.trials if trial.measurement]

    @cached_property
    def speeds(self) -> Speeds:
        """The source of every layout's speed. A trial must have been timed."""
        return Speeds(self.runs)

    @cached_property
    def ranked(self) -> list[LayoutResult]:
        """The layouts that ran, fastest first."""
        found = layout_results_of(self.job, self.trials, self.baseline, self.same_job)
        return sorted(found, key=lambda each: -self.speeds.mean(each.key))

    @cached_property
    def allowed(self) -> list[LayoutResult]:
        """Those of them that may win, with the one that has won."""
        found, won = set(contenders(self.ranked)), self._stored_winner
        return [each for each in self.ranked if each in found or won in each.whole_runs]

    @cached_property
    def _stored_winner(self) -> Trial | None:
        """The trial that won as the study ended, unless the spec has since changed who may win."""
        if self.ending is None or self.ending.criteria != self.job.spec.criteria:
            return None
        return next((trial for trial in self.trials if trial.number == self.ending.winner), None)

    @property
    def leader(self) -> LayoutResult | None:
        """The fastest layout that may win. Its speed may be extrapolated."""
        return next(iter(self.allowed), None)

    @cached_property
    def standing(self) -> Verdict | None:
        """The verdict as things stand; None until a layout that may win has run whole."""
        if not self.allowed:
            return None
        most = self.job.spec.final.finalists
        return verdict_of(self.speeds, self.ranked, self.allowed, most, self._stored_winner)

    @property
    def verdict(self) -> Verdict | None:
        """The result of the study, once it is over."""
        return self.standing if self.ending else None

    @cached_property
    def best(self) -> Trial | None:
        """The winner's trial; until there is one, that of the fastest at the full batch."""
        for each in self.allowed if self.verdict is None else ():
            if each.whole_runs:
                break
            if each.measurement.source == "measured":
                return each.trial
        return self.standing.winner.trial if self.standing else None

    def rule(self, spent_s: float = 0, cold_start_s: float = 0) -> Rule:
        """What is worth running next. `spent_s` is the study's wall time so far."""
        spec, leader = self.job.spec, self.leader
        baseline = next((e.key for e in self.ranked if e.is_baseline and not e.has_failed), None)
        run_s = math.inf
        if leader and spec.run_samples:
            run_s = spec.run_samples * spec.tokens_per_sample / self.speed_of(leader.key)
        least_s = [run.least_s(spec.trial) for run in self.runs]
        price = Price(
            launches=sum(not trial.is_void for trial in self.trials),
            min_gain=spec.budget.min_gain,
            usual_s=statistics.fmean(least_s) if least_s else None,
            run_s=run_s,
            spent_s=spent_s,
        )
        # A finished study owes no run to a layout that its final left out.
        is_over = self._stored_winner and self.ending and not self.ending.is_cut_short
        allowed = [each.key for each in self.allowed if each.whole_runs or not is_over]
        faster = takewhile(lambda each: each is not leader, self.ranked)
        doubts_loss = any(each.fault and each.key in self.losses.faults for each in faster)
        settings = spec.trial, spec.final
        return Rule(self.runs, allowed, baseline, price, *settings, cold_start_s, doubts_loss)

    def for_the_sampler(self) -> list[Trial]:
        """The trials as the search's sampler should learn from them.

        Those of a layout that turned out unable to win become failures.
        """
        faulty = self.same_job.fault  # one in doubt may yet win
        suspect = (e for e in self.ranked if faulty(e.key) or e.is_memory_climbing or e.has_failed)
        barred = {each.key for each in suspect} - {each.key for each in self.allowed}
        return [
            replace(trial, result=Result(Outcome.NUMERIC))
            if barred and trial.measurement and trial.layout.effective() in barred
            else trial
            for trial in self.trials
        ]

    def speed_of(self, layout: Layout) -> float:
        """The tokens (or samples) a second of a layout that was timed, over all of its runs."""
        return math.exp(self.speeds.mean(layout.effective()))

    def figures_of(self, trial: Trial) -> Measurement:
        """A timed trial's measurement, at the speed of its layout if it is one that gives that."""
        found, layout = trial.measurement, trial.layout.effective()
        assert found is not None
        if not trial.is_whole and any(r.trial.is_whole for r in self.runs if r.layout == layout):
            return found
        mean_s = found.tokens_per_step / self.speed_of(layout)
        real = found.real_tokens_per_s and found.real_tokens_per_s * found.sustained_s / mean_s
        return replace(found, mean_s=mean_s, real_tokens_per_s=real)

    def profile_of(self, layout: Layout) -> StepProfile | None:
        """Where a layout's step goes, if one of its launches was profiled."""
        own = (t.result for t in self.trials if t.layout.effective() == layout.effective())
        return next((each.profile for each in own if each and each.profile), None)

    def speedup_of(self, layout: Layout) -> float | None:
        """The speed of a layout that was timed, over the baseline's; None if that was not."""
        baseline = next((each for each in self.ranked if each.is_baseline), None)
        return self.speed_of(layout) / self.speed_of(baseline.key) if baseline else None


def read_ranking(folder: StudyFolder) -> Ranking:
    """Opens a stored study and ranks its trials."""
    job, (trials, ending) = folder.read_job(), read_study(folder)
    return Ranking(job, tuple(trials), ending)
