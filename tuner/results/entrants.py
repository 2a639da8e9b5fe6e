"""A study's trials, gathered by layout."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tuner.records import Measurement, Trial, deserves_another_try
from tuner.space.enumeration import baseline_of, is_in_space
from tuner.space.layout import Layout
from tuner.spec.job import Job
from tuner.trainers.registry import problem_of_job


@dataclass(frozen=True)
class Entrant:
    """A layout that ran in the search."""

    trial: Trial
    measurement: Measurement
    repeats: tuple[Trial, ...]  # its confirm trials
    is_eligible: bool  # False if the spec has since been narrowed to leave it out
    is_baseline: bool
    peak_mib: float  # reserved, in the fullest of its trials
    spare: float | None  # the share of the device left then
    has_headroom: bool

    @property
    def layout(self) -> Layout:
        return self.trial.layout

    @property
    def has_failed(self) -> bool:
        """When it was measured again. Such a layout cannot be trusted with a long run."""
        failures = [trial for trial in self.repeats if trial.result and not trial.measurement]
        return not deserves_another_try(failures)


def entrants_of(job: Job, trials: Sequence[Trial]) -> list[Entrant]:
    """Fastest first, by tokens a second in the search."""
    problem = problem_of_job(job)
    baseline = baseline_of(problem)
    repeats: defaultdict[Layout, list[Trial]] = defaultdict(list)
    for trial in trials:
        if trial.phase == "confirm":
            repeats[trial.layout.effective()].append(trial)

    def entrant(trial: Trial, measurement: Measurement) -> Entrant:
        layout = trial.layout.effective()
        measured = _measurements(trial, *repeats[layout])
        fullest = max(measured, key=lambda each: each.mem_reserved_mib or 0)
        return Entrant(
            trial,
            measurement,
            tuple(repeats[layout]),
            is_eligible=is_in_space(trial.layout, problem),
            is_baseline=baseline is not None and baseline.effective() == layout,
            peak_mib=fullest.mem_reserved_mib or 0,
            spare=_spare_share(job, fullest),
            has_headroom=has_headroom(job, fullest),
        )

    found = [entrant(t, t.measurement) for t in trials if t.measurement and t.phase == "search"]
    return sorted(found, key=lambda each: -each.measurement.tokens_per_s)


def has_headroom(job: Job, measurement: Measurement) -> bool:
    spare = _spare_share(job, measurement)
    return spare is None or spare >= job.spec.headroom


def _spare_share(job: Job, measurement: Measurement) -> float | None:
    usable_mib, peak_mib = job.usable_mib(measurement.context_mib), measurement.mem_reserved_mib
    if usable_mib is None or peak_mib is None:
        return None
    return (usable_mib - peak_mib) / (job.memory_mib or job.hardware.memory_mib or usable_mib)


def _measurements(*trials: Trial) -> list[Measurement]:
    return [trial.measurement for trial in trials if trial.measurement]
