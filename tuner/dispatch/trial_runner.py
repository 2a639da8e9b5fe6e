"""Real trials: a layout becomes a launch on the gang, and its output becomes a result."""

import math
import time
from dataclasses import dataclass, replace
from functools import partial

from tuner.dispatch.base import OnStep
from tuner.dispatch.gang import Gang
from tuner.dispatch.stopwatch import Stopwatch
from tuner.dispatch.supervise import Failure, Supervisor
from tuner.dispatch.trial_logs import TrialLogs, log_name
from tuner.logs.readings import Fact, Peak, Reading, Step
from tuner.records import Outcome, Result, Trial
from tuner.spec.job import Job
from tuner.store.folder import StudyFolder
from tuner.trainers.base import Trainer


class _Observer:
    """Takes all that a trial's ranks report."""

    def __init__(self, stopwatch: Stopwatch, job: Job, on_step: OnStep) -> None:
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
class TrialRunner:
    gang: Gang
    trainer: Trainer
    job: Job
    study: StudyFolder

    def run(self, trial: Trial, to_beat: float | None, on_step: OnStep) -> Result:
        spec = self.job.spec
        stopwatch = Stopwatch(trial.layout, spec, to_beat)
        observer = _Observer(stopwatch, self.job, on_step)
        has_enough = stopwatch.has_enough if trial.phase == "search" else stopwatch.has_run_long
        folder = self.study.trial(trial.number)
        folder.mkdir(parents=True, exist_ok=True)
        logs = TrialLogs(folder)
        began, new_reader = time.monotonic(), partial(self.trainer.reader, spec)
        supervisor = Supervisor(self.gang, new_reader, spec.trial, logs, observer.take)
        failure = supervisor.run(
            self.trainer.launch(self.job, trial.layout, trial.phase),
            until=lambda: observer.failure is not None or has_enough(),
        )
        failure = observer.failure or failure
        if not (failure or stopwatch.timed >= spec.trial.steps or has_enough()):
            failure = _too_few_steps(supervisor, stopwatch)
        result = Result(Outcome.OK, stopwatch.measurement, log=observer.log)
        if failure:
            result = self._failed(failure)
        logs.close(also=failure.rank if failure else 0)
        hosts = tuple(node.host for node in self.gang.nodes)
        software = tuple(self.job.hardware.software.items())
        return replace(result, wall_s=time.monotonic() - began, hosts=hosts, software=software)

    def _failed(self, failure: Failure) -> Result:
        outcome, log = failure.outcome, log_name(failure.rank)
        is_capped = self.job.device == "cpu" and self.job.memory_mib
        if outcome is Outcome.OOM_HOST and is_capped and not failure.is_suspected:
            outcome = Outcome.OOM_DEVICE  # on CPU the cap is the device's memory
        cause, node = failure.cause, self.gang.node_of(failure.rank)
        if outcome is Outcome.OOM_DEVICE and (trouble := self.gang.trouble()):
            outcome, cause, node = Outcome.INFRA, f"out of memory, but {trouble}", trouble.node
        is_suspected = failure.is_suspected and outcome is not Outcome.INFRA
        may_be_the_node = outcome in (Outcome.INFRA, Outcome.UNKNOWN)
        self.gang.blamed = node if may_be_the_node else None
        blamed = node.host if may_be_the_node else None
        return Result(outcome, cause=cause, log=log, is_suspected=is_suspected, blamed=blamed)


def _too_few_steps(supervisor: Supervisor, stopwatch: Stopwatch) -> Failure:
    if evidence := supervisor.classifier.evidence:
        return supervisor.failure_by(evidence)
    timed = f"{stopwatch.timed} of {stopwatch.spec.trial.steps} timed steps"
    cause = f"the trainer exited with status 0 after {timed}"
    if stopwatch.spec.trainer and not stopwatch.timed:
        cause += ". If it trained, its step times were not read: see trainer.step_time"
    return Failure(Outcome.UNKNOWN, cause, 0)
