"""Real trials: a layout becomes a launch on the gang, and its output becomes a result."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tuner.dispatch.gang import Gang
from tuner.dispatch.supervise import Failure, Supervisor, log_name
from tuner.records import Measurement, Outcome, Result
from tuner.space.layout import Layout
from tuner.spec.job import Job
from tuner.trainers.base import PeakMemory, Reading, Step, Trainer


@dataclass(frozen=True)
class RayDispatcher:
    gang: Gang
    trainer: Trainer
    job: Job

    def run(self, layout: Layout, folder: Path, on_step: Callable[[Step], None]) -> Result:
        readings: list[Reading] = []

        def collect(rank: int, reading: Reading) -> None:
            readings.append(reading)
            if isinstance(reading, Step):
                on_step(reading)

        self.gang.place()
        (folder / log_name(0)).touch()
        began = time.monotonic()
        supervisor = Supervisor(self.gang, self.trainer, self.job.spec.trial, folder, collect)
        failure = supervisor.run(self.trainer.launch(self.job, layout, "trial"))
        result = self._failed(failure, folder) if failure else self._measured(layout, readings)
        hosts = tuple(node.host for node in self.gang.nodes)
        return replace(result, wall_s=time.monotonic() - began, hosts=hosts)

    def _failed(self, failure: Failure, folder: Path) -> Result:
        outcome, log = failure.outcome, log_name(failure.rank)
        (folder / log).touch()
        if outcome is Outcome.OOM_HOST and self.job.device == "cpu" and self.job.memory_mib:
            outcome = Outcome.OOM_DEVICE  # on CPU the cap is the device's memory
        return Result(outcome, cause=failure.cause, log=log)

    def _measured(self, layout: Layout, readings: Sequence[Reading]) -> Result:
        timed = [step for step in readings if isinstance(step, Step) and step.is_timed]
        wanted = self.job.spec.trial.steps
        if len(timed) < wanted:
            cause = f"the trainer exited with status 0 after {len(timed)} of {wanted} timed steps"
            return Result(Outcome.UNKNOWN, cause=cause, log=log_name(0))
        peaks = [peak for peak in readings if isinstance(peak, PeakMemory)]
        measurement = Measurement(
            steps_s=tuple(step.step_s for step in timed),
            tokens_per_step=layout.gbs * self.job.spec.model.seq,
            loss=timed[-1].loss,
            mem_alloc_mib=max((peak.alloc_mib for peak in peaks), default=None),
            mem_reserved_mib=max((peak.reserved_mib for peak in peaks), default=None),
        )
        return Result(Outcome.OK, measurement, log=log_name(0))
