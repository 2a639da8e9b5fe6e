"""The devices under test, and short training runs on them."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tuner.adapters.registry import trainer_of
from tuner.command.launch import Launch
from tuner.cost.calibration import fitted
from tuner.cost.cases import Case, setting_of_job
from tuner.cost.forecast import Forecast
from tuner.dispatch.gang import LocalGang
from tuner.dispatch.node.gpus import Gpu
from tuner.dispatch.survey import Survey, survey
from tuner.dispatch.trial.recorder import Recorder, RunError
from tuner.knobs.layout import Layout
from tuner.logs.own import OwnLog
from tuner.logs.readings import Peak, Reader, Step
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
    gang: LocalGang
    gpus: Sequence[Gpu]  # none on CPU
    found: Survey  # on the first device

    @property
    def survey_launch(self) -> Launch:
        """The launch that times the devices and their links, with a trial's variables."""
        return trainer_of(self.request.spec).survey(self.request)

    def hardware(self, gpus_per_node: int = 1) -> Hardware:
        """Nodes of this device, with the rates that were measured on it."""
        return self.found.hardware.model_copy(update={"gpus_per_node": gpus_per_node})

    def run(
        self,
        launch: Launch,
        ranks: int,
        new_reader: Callable[[], Reader] = OwnLog,
        until: Callable[[Recorder], bool] = lambda _: False,
    ) -> Recorder:
        """Runs a launch on so many ranks, to its end or `until`. Raises `RunError` if it fails."""
        self.gang.ranks_per_node = ranks
        run = Recorder(self.gang, self.request.spec.trial, new_reader)
        if failure := run.run(launch, lambda: until(run)):
            raise RunError(failure.outcome, failure.cause)
        return run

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
        launch = trainer_of(job.spec).launch(job, layout, "search")
        launch = replace(launch, command=(*launch.command, "--steps", str(steps), *flags))
        if job.gpus > len(self.gpus) == 1:
            launch = replace(launch, rank_env={**launch.rank_env, **_ON_ONE_GPU})
        run = self.run(launch, job.gpus)
        applied = tuple(step for step in run.found(Step) if step.is_applied)
        if len(applied) != steps:
            raise RunError(Outcome.UNKNOWN, f"the trainer reported {len(applied)} of {steps} steps")
        last = run.found(Peak)[-1]
        return TrainingRun(applied, last.alloc_mib or 0, last.reserved_mib or 0)

    def predict(self, model: Model, layout: Layout) -> Forecast:
        """Returns the cost models' forecast of memory and step time on these devices.

        Its columns hold this one layout, at index 0.
        """
        setting = setting_of_job(self._job(model, layout))
        assert setting is not None
        return Forecast.of([Case(setting, layout)], fitted())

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
        spec = self.request.spec.with_limits(shorten=False).model_copy(update=changes)
        request = Request(spec=spec, gpus=count, device=self.request.device, memory_mib=cap_mib)
        return Job.of(request, self.hardware(count))


@contextmanager
def open_testbed(request: Request, gpus: Sequence[Gpu]) -> Iterator[Testbed]:
    """Starts a rank server on `gpus`, or on CPU if there are none, and surveys the first device."""
    with LocalGang([gpu.name for gpu in gpus]) as gang:
        yield Testbed(request, gang, gpus, survey(gang, trainer_of(request.spec), request))
