"""One rank of a training run: set up, step, measure."""

import math
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from trials import rendezvous, report
from trials.config import Config
from trials.data import micro_batches
from trials.devices import open_device
from trials.devices.base import DTYPES, Device
from trials.engine import Engine
from trials.parallel.grid import Grid, build_grid
from trials.parallel.links import Links
from trials.parallel.pipeline import Pipeline
from trials.parallel.schedule import Schedule


@dataclass(frozen=True)
class Step:
    """The same on every rank."""

    step_s: float  # the slowest rank's
    loss: float
    grad_norm: float
    skipped: bool
    micro_batches: int
    # The worst rank's peaks. Optimizer state appears with the first applied step, so only a
    # second one shows them.
    mem_alloc_mib: float | None
    mem_reserved_mib: float | None


class Trainer:
    def __init__(self, config: Config, grid: Grid, device: Device) -> None:
        layout, shape, where = config.layout, config.shape, device.torch_device
        self.config, self.grid, self.device = config, grid, device
        self.precision = config.precision or device.default_precision
        self.engine = Engine(config, self.precision, grid, where)
        links = Links(
            grid.pp,
            grid.mp if layout.scatter_gather else None,
            (layout.mbs, shape.seq, shape.hidden),
            DTYPES[self.precision],
            where,
        )
        self._counts = config.short_steps or (layout.micro_batches,)
        schedules = (Schedule(layout.pp, layout.interleave, count) for count in self._counts)
        self._pipelines = [
            Pipeline(schedule, self.engine.stage, self.engine, links, where)
            for schedule in schedules
        ]
        self.applied_steps = 0

    def step(self) -> Step:
        """One attempt at an optimizer step. After a skipped one, the same data comes again."""
        grid, where = self.grid, self.device.torch_device
        turn = self.applied_steps % len(self._counts)
        count = self._counts[turn]
        self.device.synchronize()
        start = time.perf_counter()
        batches = micro_batches(self.config, self.applied_steps, grid.dp.index, where)
        own_loss = self._pipelines[turn].accumulate_gradients(batches[:count])
        update = self.engine.step()
        self.device.synchronize()
        own_s = time.perf_counter() - start

        peak = self.device.peak()
        times_s, losses, allocated_mib, reserved_mib = self.from_every_rank(
            own_s, own_loss.item(), peak.allocated_mib, peak.reserved_mib
        )
        loss = sum(losses) / (grid.dp.size * grid.mp.size)
        may_overflow = self.precision == "fp16" and not update.applied
        if not (may_overflow or (update.applied and math.isfinite(loss + update.grad_norm))):
            raise FloatingPointError(
                f"step {self.applied_steps + 1} is not finite: "
                f"loss {loss}, gradient norm {update.grad_norm}"
            )
        self.applied_steps += update.applied
        is_steady = self.applied_steps >= 2
        return Step(
            step_s=max(times_s),
            loss=loss,
            grad_norm=update.grad_norm,
            skipped=not update.applied,
            micro_batches=count,
            mem_alloc_mib=max(allocated_mib) if is_steady else None,
            mem_reserved_mib=max(reserved_mib) if is_steady else None,
        )

    def steps_until(self, applied_steps: int) -> Iterator[Step]:
        while self.applied_steps < applied_steps:
            yield self.step()

    def from_every_rank(self, *values: float) -> list[list[float]]:
        """For each value, a list of every rank's."""
        own = torch.tensor(values, dtype=torch.float64, device=self.device.torch_device)
        return self.grid.world.gather(own).view(-1, len(values)).T.tolist()


def connect(config: Config, place: rendezvous.Place) -> tuple[Grid, Device]:
    device = open_device(config.device, place.local_rank)
    timeout = timedelta(seconds=config.timeout_s)
    rendezvous.join(place, device.backend, timeout, config.local_store)
    return build_grid(config.layout, device.torch_device, timeout), device


def run(config: Config, place: rendezvous.Place) -> None:
    grid, device = connect(config, place)
    with ExitStack() as cap:
        if config.memory_mib is not None:
            cap.enter_context(device.capped(config.memory_mib))
        _train(config, grid, device)
    dist.destroy_process_group()


def _train(config: Config, grid: Grid, device: Device) -> None:
    def emit(event: str, **fields: object) -> None:
        if grid.world.index == 0:
            report.emit(event, **fields)

    warmup_steps = max(config.warmup_steps, 2)
    with device.watching_memory():
        trainer = Trainer(config, grid, device)
        emit("start", layout=asdict(config.layout), device=device.name, precision=trainer.precision)
        for step in trainer.steps_until(min(warmup_steps, config.steps)):
            emit("step", step=trainer.applied_steps, warmup=True, **asdict(step))
    timed_s = []
    for step in trainer.steps_until(config.steps):
        emit("step", step=trainer.applied_steps, warmup=False, **asdict(step))
        if not step.skipped and step.micro_batches == config.layout.micro_batches:
            timed_s.append(step.step_s)

    step_s = statistics.median(timed_s) if timed_s else None
    emit(
        "result",
        step_s=step_s,
        tokens_per_s=step_s and config.layout.gbs * config.shape.seq / step_s,
        loss=step.loss,
        mem_alloc_mib=step.mem_alloc_mib,
        mem_reserved_mib=step.mem_reserved_mib,
    )
