"""Real trials: a layout becomes a launch on the gang, and its output becomes a result."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tuner.dispatch.gang import Gang
from tuner.dispatch.stopwatch import Stopwatch
from tuner.dispatch.supervise import Failure, Supervisor, log_name
from tuner.records import Outcome, Result, Trial
from tuner.spec.job import Job
from tuner.store.folder import StudyFolder
from tuner.trainers.base import Reading, Step, Trainer


@dataclass(frozen=True)
class RayDispatcher:
    gang: Gang
    trainer: Trainer
    job: Job
    study: StudyFolder

    def run(self, trial: Trial, to_beat: float | None, on_step: Callable[[Step], None]) -> Result:
        layout, limits = trial.layout, self.job.spec.trial
        tokens = layout.gbs * self.job.spec.model.seq
        stopwatch = Stopwatch(layout.micro_batches, tokens, limits, to_beat)

        def collect(rank: int, reading: Reading) -> None:
            if isinstance(reading, Step):
                stopwatch.add(reading)
                on_step(reading)

        self.gang.place()
        folder = self.study.trial(trial.number)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / log_name(0)).touch()
        began = time.monotonic()
        failure = Supervisor(self.gang, self.trainer, limits, folder, collect).run(
            self.trainer.launch(self.job, layout, trial.phase),
            until=stopwatch.has_enough if trial.phase == "search" else stopwatch.has_run_long,
        )
        if failure:
            result = self._failed(failure, folder)
        elif stopwatch.timed >= limits.steps or stopwatch.has_enough():
            result = Result(Outcome.OK, stopwatch.measurement, log=log_name(0))
        else:
            timed = f"{stopwatch.timed} of {limits.steps} timed steps"
            cause = f"the trainer exited with status 0 after {timed}"
            result = Result(Outcome.UNKNOWN, cause=cause, log=log_name(0))
        hosts = tuple(node.host for node in self.gang.nodes)
        return replace(result, wall_s=time.monotonic() - began, hosts=hosts)

    def _failed(self, failure: Failure, folder: Path) -> Result:
        outcome, log = failure.outcome, log_name(failure.rank)
        (folder / log).touch()
        if outcome is Outcome.OOM_HOST and self.job.device == "cpu" and self.job.memory_mib:
            outcome = Outcome.OOM_DEVICE  # on CPU the cap is the device's memory
        return Result(outcome, cause=failure.cause, log=log)
