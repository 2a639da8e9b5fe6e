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

from trials import rehearsal, rendezvous, report
from trials.checkpoints import Checkpoints
from trials.config import Config
from trials.data.batches import Batches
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
    lr: float
    skipped: bool
    micro_batches: int
    # The worst rank's peaks. Optimizer state appears with the first applied step, so only a
    # second one shows them.
    mem_alloc_mib: float | None
    mem_reserved_mib: float | None
    context_mib: float  # the worst rank's memory outside the allocator: CUDA's and NCCL's own


class Trainer:
    def __init__(self, config: Config, grid: Grid, device: Device) -> None:
        layout, shape, where = config.layout, config.shape, device.torch_device
        self.config, self.grid, self.device = config, grid, device
        self.precision = config.precision or device.default_precision
        self._batches = Batches(config, grid.dp_index, grid.cp.index, where)
        self.engine = Engine(config, self.precision, grid, where)
        self.checkpoints = Checkpoints(config, self.precision, grid, self.engine)
        length = shape.seq // (layout.cp * (layout.mp if layout.sequence_parallel else 1))
        links = Links(
            grid.pp,
            grid.mp if layout.scatter_gather else None,
            (layout.mbs, length, shape.hidden),
            DTYPES[self.precision],
            where,
            is_rehearsal=config.is_rehearsal,
        )
        self._counts = config.short_steps or (layout.micro_batches,)
        schedules = (Schedule(layout.pp, layout.interleave, count) for count in self._counts)
        self._pipelines = [
            Pipeline(schedule, self.engine.stage, self.engine, links, where)
            for schedule in schedules
        ]
        self.applied_steps = self.checkpoints.resume() if config.saving.folder else 0

    def step(self) -> Step:
        """One attempt at an optimizer step. After a skipped one, the same data comes again."""
        grid, lr = self.grid, self.config.adamw.lr_at(self.applied_steps + 1)
        turn = self.applied_steps % len(self._counts)
        count = self._counts[turn]
        self.device.synchronize()
        start = time.perf_counter()
        batches = self._batches.of_step(self.applied_steps)
        own_loss = self._pipelines[turn].accumulate_gradients(batches[:count])
        update = self.engine.step(lr)
        self.device.synchronize()
        own_s = time.perf_counter() - start

        peak = self.device.peak()
        times_s, losses, allocated_mib, reserved_mib, context_mib = self.from_every_rank(
            own_s, own_loss.item(), peak.allocated_mib, peak.reserved_mib, self.device.context_mib()
        )
        loss = sum(losses) / (grid.data.size * grid.mp.size)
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
            lr=lr,
            skipped=not update.applied,
            micro_batches=count,
            mem_alloc_mib=max(allocated_mib) if is_steady else None,
            mem_reserved_mib=max(reserved_mib) if is_steady else None,
            context_mib=max(context_mib),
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
    if config.is_rehearsal:
        rehearsal.join_alone(place)
    else:
        rendezvous.join(place, device.backend, timeout, config.local_store)
    return build_grid(
        config.layout, config.shape.tied_embeddings, device.torch_device, timeout
    ), device


def run(config: Config, place: rendezvous.Place) -> None:
    grid, device = connect(config, place)
    with ExitStack() as cap:
        if config.memory_mib is not None:
            cap.enter_context(device.capped(config.memory_mib))
        _train(config, grid, device)
    dist.destroy_process_group()


def _train(config: Config, grid: Grid, device: Device) -> None:
    def emit(event: str, **fields: object) -> None:
        if grid.world.index == 0 or config.is_rehearsal:
            report.emit(event, **fields)

    saving, timed_s = config.saving, list[float]()
    step: Step | None = None

    def steps_until(last: int, *, is_warmup: bool) -> None:
        nonlocal step
        for step in trainer.steps_until(min(last, config.steps)):
            number = trainer.applied_steps
            emit("step", step=number, warmup=is_warmup, **asdict(step))
            if (
                not (is_warmup or step.skipped)
                and step.micro_batches == config.layout.micro_batches
            ):
                timed_s.append(step.step_s)
            is_due = number % saving.every == 0 or number == config.steps
            if saving.folder and is_due and not step.skipped:
                trainer.checkpoints.save(number)
                emit("save", step=number)

    with device.watching_memory():
        trainer = Trainer(config, grid, device)
        about = {"layout": asdict(config.layout), "model": asdict(config.shape)}
        first = trainer.applied_steps
        emit("start", **about, device=device.name, precision=trainer.precision, resumed=first)
        steps_until(first + max(config.warmup_steps, 2), is_warmup=True)
        if saving.rehearses:
            trainer.checkpoints.rehearse()
            emit("save", step=trainer.applied_steps, rehearsed=True)
    steps_until(config.steps, is_warmup=False)
    if step is None:  # the checkpoint was of the last step
        return

    step_s = statistics.median(timed_s) if timed_s else None
    emit(
        "result",
        step_s=step_s,
        samples_per_s=step_s and config.layout.gbs / step_s,
        tokens_per_s=step_s and config.layout.gbs * config.shape.seq / step_s,
        loss=step.loss,
        mem_alloc_mib=step.mem_alloc_mib,
        mem_reserved_mib=step.mem_reserved_mib,
    )
