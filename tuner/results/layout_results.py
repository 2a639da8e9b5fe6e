"""A study's trials, gathered by layout.

A layout's first trial has the phase `search`, and its repeats, the final, have `confirm`. The
baseline is the user's present layout.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from tuner.adapters.registry import problem_of_job
from tuner.knobs.layout import Layout
from tuner.records import Measurement, Trial
from tuner.results.same_job import SameJob
from tuner.space.enumeration import is_in_space
from tuner.spec.job import Job

_MOST_FAILURES = 3


@dataclass(frozen=True, eq=False)
class LayoutResult:
    """A layout that ran in the search, with its runs in the final and what may bar it."""

    key: Layout  # without the knobs that have no effect in it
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
    def whole_runs(self) -> list[Trial]:
        """Its trials that were timed as its export will run."""
        return [trial for trial in (self.trial, *self.repeats) if trial.is_whole]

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
        """True if its memory still rose at the end of the longest of its whole runs."""
        runs = _measurements(*self.whole_runs)
        return bool(runs) and max(runs, key=lambda run: len(run.steps_s)).is_memory_climbing


def layout_results_of(
    job: Job, trials: Sequence[Trial], baseline: Layout | None, same_job: SameJob
) -> list[LayoutResult]:
    """Returns a result for each measured search trial.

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
            layout,
            trial,
            measurement,
            tuple(repeats[layout]),
            is_eligible=is_in_space(trial.layout, problem),
            is_baseline=layout == baseline,
            peak_mib=fullest.mem_reserved_mib or 0,
            spare=_spare_share(job, fullest),
            has_headroom=has_headroom(job, fullest),
            fault=same_job.fault(layout) or same_job.doubt(layout),
        )

    searched = (trial for trial in trials if trial.phase == "search")
    return [layout_result(trial, trial.measurement) for trial in searched if trial.measurement]


def contenders(layout_results: Sequence[LayoutResult]) -> list[LayoutResult]:
    """The layouts that may win, in the given order.

    They are in the spec's space, train the same job and have not failed in the final. Steady
    memory and headroom (enough memory to spare) are required only if some layout has them.
    """
    sound = [
        each for each in layout_results if each.is_eligible and not (each.has_failed or each.fault)
    ]
    # If memory climbed in every search trial, the trainer is at fault and no layout is.
    if not all(each.measurement.is_memory_climbing for each in layout_results):
        sound = [each for each in sound if not each.is_memory_climbing] or sound
    return [each for each in sound if each.has_headroom] or sound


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
