"""The rows of the report's tables of trials and of rehearsals.

The baseline is the user's present layout.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tuner.records import Trial
from tuner.report.facts import forecast_of
from tuner.report.losses import loss_result
from tuner.report.steps import Steps
from tuner.results.ranking import Ranking
from tuner.store.rehearsals import Rehearsal


@dataclass(frozen=True)
class TrialRow:
    """A trial, with what the rest of the study says about it."""

    trial: Trial
    is_best: bool
    is_baseline: bool
    steps: Steps
    loss: str  # its layout's result in the loss check
    remark: str  # why it failed or does not count, or what was odd in its steps


def trial_rows(ranking: Ranking) -> Iterator[TrialRow]:
    """Yields a row for each trial, in their order."""
    best, finalists = ranking.best, ranking.verdict.results if ranking.verdict else ()
    set_aside = {run.number for each in finalists for run in each.set_aside}
    left_out = {each.layout.effective() for each in ranking.ranked if not each.is_eligible}
    for trial in ranking.trials:
        layout, found = trial.layout.effective(), trial.measurement
        remarks = (
            trial.result and trial.result.cause,
            found and ranking.losses.faults.get(layout),
            found and layout in left_out and "outside the present space",
            trial.number in set_aside and "set aside, as its repeats were far faster",
            found and not found.is_steady and "still speeding up",
            found and found.is_memory_climbing and "memory still climbing",
        )
        yield TrialRow(
            trial,
            is_best=best is not None and trial.number == best.number,
            is_baseline=layout == ranking.baseline,
            steps=Steps.of(trial),
            loss=loss_result(ranking.losses, layout) if found else "",
            remark="; ".join(each for each in remarks if each),
        )


@dataclass(frozen=True)
class RehearsalRow:
    """A rehearsal, between what was predicted for its layout and what a trial then did."""

    rehearsal: Rehearsal
    predicted_mib: float | None  # the peak of its tensors
    trial: Trial | None  # the layout's last in the search that was not cut off


def rehearsal_rows(ranking: Ranking, rehearsals: Sequence[Rehearsal]) -> list[RehearsalRow]:
    """A row for each rehearsal, in the order in which they ran."""
    ended = (t for t in ranking.trials if t.phase == "search" and t.result and not t.is_void)
    tried = {trial.layout.effective(): trial for trial in ended}
    forecast = forecast_of(ranking.job, [each.layout for each in rehearsals])
    peaks_mib = forecast.tensors.total.tolist() if forecast else [None] * len(rehearsals)
    return [
        RehearsalRow(each, peak_mib, tried.get(each.layout.effective()))
        for each, peak_mib in zip(rehearsals, peaks_mib, strict=True)
    ]
