"""The devices under test, and short training runs on them."""

import os
import statistics
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from tuner.adapters.builtin.trainer import BuiltinTrainer
from tuner.cost.calibration import fitted
from tuner.cost.cases import Case, setting_of_job
from tuner.cost.forecast import Forecast
from tuner.dispatch.node.gpus import Gpu
from tuner.doctor.deep.ranks import LocalRanks, Logs, RunError
from tuner.knobs.layout import Layout
from tuner.logs.own import OwnLog
from tuner.logs.readings import DeviceReport, Peak, Reading, Step
from tuner.records import Outcome
from tuner.spec.fields import Precision
from tuner.spec.job import Hardware, Job, Request
from tuner.spec.models.model import Model

_WARMUP_STEPS = 2
# NCCL refuses two ranks of one host on one GPU. Each poses as a host, and they talk over loopback.
_ON_ONE_GPU = {
    "LOCAL_RANK": "0",
    "NCCL_HOSTID": "rank$RANK",
    "NCCL_NET": "Socket",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MAX_NCHANNELS": "2",
}


@dataclass(frozen=True)
class TrainingRun:
    """The steps and the peak memory of a short training run."""

    steps: tuple[Step, ...]  # those that were applied
    allocated_mib: float
    reserved_mib: float

    @property
    def step_s(self) -> float:
        """The median seconds of a step after the warm-up."""
        return statistics.median(step.step_s for step in self.steps[_WARMUP_STEPS:])


@dataclass(frozen=True)
class Testbed:
    """This machine's devices, on which the deep checks train and predict."""

    request: Request
    ranks: LocalRanks
    gpus: Sequence[Gpu]  # none on CPU
    device: DeviceReport  # rank 0's

    def train(
        self,
        model: Model,
        layout: Layout,
        *flags: str,
        steps: int = _WARMUP_STEPS + 1,
        precision: Precision | None = None,
        cap_mib: float | None = None,
    ) -> TrainingRun:
        """Runs the built-in trainer as a search trial would, but for `steps` whole steps.

        `flags` are added to the trainer's command, and `cap_mib` limits each rank's memory. Raises
        `RunError` if the run fails.
        """
        job = self._job(model, layout, precision, cap_mib)
        launch = BuiltinTrainer().launch(job, layout, "search")
        launch = replace(launch, command=(*launch.command, "--steps", str(steps), *flags))
        if job.gpus > len(self.gpus) == 1:
            launch = replace(launch, rank_env={**launch.rank_env, **_ON_ONE_GPU})
        readings = _parse_rank0_log(self.ranks.run(launch, job.gpus))
        applied = tuple(each for each in readings if isinstance(each, Step) and each.is_applied)
        if len(applied) != steps:
            raise RunError(Outcome.UNKNOWN, f"the trainer reported {len(applied)} of {steps} steps")
        last = [each for each in readings if isinstance(each, Peak)][-1]
        return TrainingRun(applied, last.alloc_mib or 0, last.reserved_mib or 0)

    def predict(self, model: Model, layout: Layout) -> Forecast:
        """Returns the cost models' forecast of memory and step time on these devices.

        Its columns hold this one layout, at index 0.
        """
        setting = setting_of_job(self._job(model, layout))
        assert setting is not None
        return Forecast.of([Case(setting, layout)], fitted())

    def hardware(self, gpus_per_node: int) -> Hardware:
        """Nodes of this device, with the rates that were measured on it."""
        device = self.device
        hardware = Hardware(
            name=device.name,
            memory_mib=device.memory_mib,
            gpus_per_node=gpus_per_node,
            default_precision=device.default_precision,
            python=sys.executable,
            software=dict(device.software),
            context_mib=device.context_mib,
        )
        profile = Job.of(self.request, hardware).profile.model_copy(update=device.rates)
        return hardware.model_copy(update={"profile": profile})

    def _job(
        self,
        model: Model,
        layout: Layout,
        precision: Precision | None = None,
        cap_mib: float | None = None,
    ) -> Job:
        """Builds the job for one run, on as many devices as the layout has ranks."""
        count = layout.dp * layout.mp * layout.pp
        changes = {"model": model, "gbs": (layout.gbs,), "precision": precision or "auto"}
        spec = self.request.spec.model_copy(update=changes)
        request = Request(spec=spec, gpus=count, device=self.request.device, memory_mib=cap_mib)
        return Job.of(request, self.hardware(count)).with_whole_steps()


@contextmanager
def open_testbed(request: Request, gpus: Sequence[Gpu]) -> Iterator[Testbed]:
    """Starts a rank server on `gpus`, or on CPU if there are none, and surveys the first device."""
    launch = BuiltinTrainer().survey(request)
    env = {**launch.defaults, **os.environ, **launch.env, "PYTHONUNBUFFERED": "1"}
    env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.name for gpu in gpus)
    with closing(LocalRanks(env, request.spec.trial.startup_timeout)) as ranks:
        yield Testbed(request, ranks, gpus, survey(request, ranks, 1))


def survey(request: Request, ranks: LocalRanks, count: int) -> DeviceReport:
    """Runs the built-in trainer's survey on `count` ranks, and returns rank 0's report.

    The survey trains nothing: it prints the device, the software versions and measured rates.
    """
    readings = _parse_rank0_log(ranks.run(BuiltinTrainer().survey(request), count))
    return next(each for each in readings if isinstance(each, DeviceReport))


def _parse_rank0_log(logs: Logs) -> list[Reading]:
    """Parses the built-in trainer's log of rank 0 into steps, memory peaks and device reports.

    These records, the "readings", come in the order printed. The other ranks' logs are ignored.
    """
    reader = OwnLog()
    return [reading for line in logs[0] for reading in reader.read(line)]
