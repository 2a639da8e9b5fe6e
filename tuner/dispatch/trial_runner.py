"""Real trials: a layout becomes a launch on the gang, and its output becomes a result."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tuner.dispatch.gang import Gang
from tuner.dispatch.stopwatch import Stopwatch
from tuner.dispatch.supervise import Failure, Supervisor, log_name
from tuner.logs.readings import Fact, Peak, Reading, Step
from tuner.records import Outcome, Result, Trial
from tuner.spec.job import Job
from tuner.store.folder import StudyFolder
from tuner.trainers.base import Trainer


class _Observer:
    """Takes all that a trial's ranks report."""

    def __init__(self, stopwatch: Stopwatch, job: Job, on_step: Callable[[Step], None]) -> None:
        self._stopwatch, self._on_step = stopwatch, on_step
        self._asked = {"gbs": stopwatch.layout.gbs, "gpus": job.gpus}
        for knob in ("mp", "pp"):  # at 1 it may be no knob, and fixed inside a template
            if (size := getattr(stopwatch.layout, knob)) > 1:
                self._asked[knob] = size
        self._timekeeper: int | None = None  # several ranks may print the same steps
        self.failure: Failure | None = None

    def take(self, rank: int, reading: Reading) -> None:
        match reading:
            case Peak():
                self._stopwatch.peak = self._stopwatch.peak.highest(reading)
            case Fact(column, value) if self._asked.get(column, value) != value:
                cause = f"it ran with {column} {value}, and {self._asked[column]} was asked for"
                self.failure = self.failure or Failure(Outcome.INVALID_CONFIG, cause, rank)
            case Step(number, _, loss, True) if loss is not None and not math.isfinite(loss):
                cause = f"the loss of step {number} is {loss}"
                self.failure = self.failure or Failure(Outcome.NUMERIC, cause, rank)
            case Step() if self._timekeeper in (None, rank):
                self._timekeeper = rank
                self._stopwatch.add(reading)
                self._on_step(reading)

    @property
    def log(self) -> str:
        return log_name(self._timekeeper or 0)


@dataclass(frozen=True)
class RayDispatcher:
    gang: Gang
    trainer: Trainer
    job: Job
    study: StudyFolder

    def run(self, trial: Trial, to_beat: float | None, on_step: Callable[[Step], None]) -> Result:
        spec = self.job.spec
        stopwatch = Stopwatch(trial.layout, spec, to_beat)
        observer = _Observer(stopwatch, self.job, on_step)
        has_enough = stopwatch.has_enough if trial.phase == "search" else stopwatch.has_run_long
        self.gang.place()
        folder = self.study.trial(trial.number)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / log_name(0)).touch()
        began, new_reader = time.monotonic(), partial(self.trainer.reader, spec)
        supervisor = Supervisor(self.gang, new_reader, spec.trial, folder, observer.take)
        failure = supervisor.run(
            self.trainer.launch(self.job, trial.layout, trial.phase),
            until=lambda: observer.failure is not None or has_enough(),
        )
        failure = observer.failure or failure
        if not (failure or stopwatch.timed >= spec.trial.steps or has_enough()):
            failure = _too_few_steps(supervisor, stopwatch)
        result = Result(Outcome.OK, stopwatch.measurement, log=observer.log)
        if failure:
            result = self._failed(failure, folder)
        hosts = tuple(node.host for node in self.gang.nodes)
        return replace(result, wall_s=time.monotonic() - began, hosts=hosts)

    def _failed(self, failure: Failure, folder: Path) -> Result:
        outcome, log = failure.outcome, log_name(failure.rank)
        (folder / log).touch()
        is_capped = self.job.device == "cpu" and self.job.memory_mib
        if outcome is Outcome.OOM_HOST and is_capped and not failure.is_suspected:
            outcome = Outcome.OOM_DEVICE  # on CPU the cap is the device's memory
        return Result(outcome, cause=failure.cause, log=log, is_suspected=failure.is_suspected)


def _too_few_steps(supervisor: Supervisor, stopwatch: Stopwatch) -> Failure:
    if evidence := supervisor.classifier.evidence:
        return supervisor.failure_by(evidence)
    timed = f"{stopwatch.timed} of {stopwatch.spec.trial.steps} timed steps"
    cause = f"the trainer exited with status 0 after {timed}"
    if stopwatch.spec.trainer and not stopwatch.timed:
        cause += ". If it trained, its step times were not read: see trainer.step_time"
    return Failure(Outcome.UNKNOWN, cause, 0)
