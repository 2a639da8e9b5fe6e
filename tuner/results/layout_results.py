"""A study's trials, gathered by layout.

The search tries many layouts. The final, whose trials have the phase `confirm`, then measures the
fastest few again. The baseline is the user's present layout.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from tuner.knobs.layout import Layout
from tuner.records import Measurement, Trial
from tuner.results.loss_check import LossCheck
from tuner.space.enumeration import is_in_space
from tuner.spec.job import Job
from tuner.trainers.registry import problem_of_job

_MOST_FAILURES = 3


@dataclass(frozen=True, eq=False)
class LayoutResult:
    """A layout that ran in the search, with its runs in the final and what may bar it."""

    trial: Trial
    measurement: Measurement
    repeats: tuple[Trial, ...]  # its confirm trials
    is_eligible: bool  # False if the spec has since been narrowed to leave it out
    is_baseline: bool
    peak_mib: float  # reserved, in the fullest of its trials
    spare: float | None  # the share of the device left then
    has_headroom: bool
    fault: str | None = None  # how it trains another model, if it does

    @property
    def layout(self) -> Layout:
        """The layout that its search trial ran."""
        return self.trial.layout

    @property
    def failures(self) -> list[Trial]:
        """Its runs in the final that failed."""
        return [t for t in self.repeats if t.result and not (t.measurement or t.is_void)]

    @property
    def has_failed(self) -> bool:
        """True if its failures in the final rule it out.

        That takes one that is never retried, two in a row, or `_MOST_FAILURES` in all.
        """
        failures = self.failures
        ended = [trial for trial in self.repeats if trial.measurement or trial in failures]
        return (
            len(failures) >= _MOST_FAILURES
            or any(trial.result and trial.result.retry == "never" for trial in failures)
            or any(not (a.measurement or b.measurement) for a, b in pairwise(ended))
        )

    @property
    def is_memory_climbing(self) -> bool:
        """True if its memory still rose at the end of the longest of its runs in the final."""
        runs = _measurements(*self.repeats)
        return bool(runs) and max(runs, key=lambda run: len(run.steps_s)).is_memory_climbing


def layout_results_of(
    job: Job, trials: Sequence[Trial], baseline: Layout | None, losses: LossCheck
) -> list[LayoutResult]:
    """Returns a result for each measured search trial, fastest first by tokens a second.

    `baseline` must be in the form that `Layout.effective` gives.
    """
    problem = problem_of_job(job)
    repeats: defaultdict[Layout, list[Trial]] = defaultdict(list)
    for trial in trials:
        if trial.phase == "confirm":
            repeats[trial.layout.effective()].append(trial)

    def layout_result(trial: Trial, measurement: Measurement) -> LayoutResult:
        layout = trial.layout.effective()
        measured = _measurements(trial, *repeats[layout])
        fullest = max(measured, key=lambda each: each.mem_reserved_mib or 0)
        return LayoutResult(
            trial,
            measurement,
            tuple(repeats[layout]),
            is_eligible=is_in_space(trial.layout, problem),
            is_baseline=layout == baseline,
            peak_mib=fullest.mem_reserved_mib or 0,
            spare=_spare_share(job, fullest),
            has_headroom=has_headroom(job, fullest),
            fault=losses.faults.get(layout),
        )

    searched = (trial for trial in trials if trial.phase == "search")
    found = [layout_result(trial, trial.measurement) for trial in searched if trial.measurement]
    return sorted(found, key=lambda each: -each.measurement.sustained_per_s)


def has_headroom(job: Job, measurement: Measurement) -> bool:
    """True if the run left free the share of device memory that the spec's `headroom` asks for.

    Also True if its peak or the limit is unknown.
    """
    spare = _spare_share(job, measurement)
    return spare is None or spare >= job.spec.headroom


def _spare_share(job: Job, measurement: Measurement) -> float | None:
    """The share of the device's memory, or of its cap, that was free at the reserved peak."""
    usable_mib, peak_mib = job.usable_mib(measurement.context_mib), measurement.mem_reserved_mib
    if usable_mib is None or peak_mib is None:
        return None
    return (usable_mib - peak_mib) / (job.memory_mib or job.hardware.memory_mib or usable_mib)


def _measurements(*trials: Trial) -> list[Measurement]:
    return [trial.measurement for trial in trials if trial.measurement]
