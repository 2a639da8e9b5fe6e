"""Short steps in torchtitan 0.2: each runs only some of the micro-batches that it fetches.

Without a pipeline, a micro-batch is a turn of the accumulation loop. With one, the loop has a
single turn, whose batch the schedule splits; a short step then takes a schedule of its own.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from .. import after_import, report

_LINEAR = ("Schedule1F1B", "ScheduleGPipe", "ScheduleInterleaved1F1B")  # from pp micro-batches on
_WHOLE_STEP = 2  # the first that has optimizer state, and never a timed one


def install(counts: Sequence[int], mbs: int) -> None:
    """Registers the patch. Steps take the two `counts` of micro-batches in turn."""
    after_import("torchtitan.components.checkpoint", partial(patch_checkpoints, counts, mbs))


def patch_checkpoints(counts: Sequence[int], mbs: int, module: Any) -> None:
    """Finds the Trainer among the states to be saved, as its own module runs as `__main__`."""
    original = module.CheckpointManager.__init__

    def init(manager: Any, *positional: Any, **named: Any) -> None:
        original(manager, *positional, **named)
        trainer = named.get("states", {}).get("train_state")
        if why := _why_whole(trainer):
            sys.stdout.write(f"\ntune runs whole steps, as {why}\n")
        else:
            trainer.train_step = _ShortSteps(trainer, counts, mbs).train_step

    module.CheckpointManager.__init__ = init


def _why_whole(trainer: Any) -> str | None:
    """The reason that a short step might not be a true part of a whole one, if there is any."""
    # Without this argument, a release divides the loss by a count that is fixed at the start.
    micro_batch = getattr(trainer, "forward_backward_step", None)
    if not (micro_batch and "global_valid_tokens" in inspect.signature(micro_batch).parameters):
        return "this torchtitan has another training loop"
    if trainer.parallel_dims.pp_enabled:
        if (name := type(trainer.pp_schedule).__name__) not in _LINEAR:
            return f"the time of {name} is not linear in a few micro-batches"
        if trainer.gradient_accumulation_steps > 1:
            return "a step fills and drains the pipeline more than once"
        if not _initialised(trainer.pp_schedule):
            return "this torch has other pipeline schedules"
    return None


def _initialised(schedule: Any) -> dict[str, bool]:
    """The flags by which a schedule knows that its stages have their receive buffers."""
    return {name: is_so for name, is_so in vars(schedule).items() if name.endswith("_initialized")}


class _ShortSteps:
    """Runs a Trainer's steps at two counts in turn, and says each step's count before it."""

    def __init__(self, trainer: Any, counts: Sequence[int], mbs: int) -> None:
        self._counts, self._mbs = counts, mbs
        self._trainer, self._train_step = trainer, trainer.train_step
        self._turns, self._steps = trainer.gradient_accumulation_steps, 0
        self._whole = trainer.pp_schedule if trainer.parallel_dims.pp_enabled else None
        self._schedules = {}
        if whole := self._whole:
            stages = whole._stages if hasattr(whole, "_stages") else whole._stage
            options = {"loss_fn": whole._loss_fn, "scale_grads": whole.scale_grads}
            self._schedules = {
                count: type(whole)(stages, n_microbatches=count, **options) for count in counts
            }

    def train_step(self, data: Iterator[Any]) -> Any:
        """Fetches a whole step, so that loading takes its true time, and trains on a part."""
        self._steps += 1
        trainer, count = self._trainer, self._counts[self._steps % 2]
        batches = [next(data) for _ in range(self._turns)]
        if self._whole is None:
            trainer.gradient_accumulation_steps = count
        elif self._steps == _WHOLE_STEP:
            # torch keeps a buffer for each micro-batch, so only a whole step shows the peak.
            trainer.pp_schedule, count = self._whole, self._whole._n_microbatches
        else:
            trainer.pp_schedule = self._schedules[count]
            if self._steps > _WHOLE_STEP:  # or it would shrink the whole step's buffers to its own
                vars(trainer.pp_schedule).update(_initialised(self._whole))
            ((inputs, labels),) = batches
            rows = len(labels) * count // self._whole._n_microbatches
            batches = [({name: each[:rows] for name, each in inputs.items()}, labels[:rows])]
        return self._train_step(self._feed(batches, count))

    def _feed(self, batches: list[Any], count: int) -> Iterator[Any]:
        """Yields a step's batches, and says how many micro-batches the step runs."""
        trainer = self._trainer
        report("short_step", step=trainer.step, micro_batches=count, mbs=self._mbs)
        yield from batches[:count]
        # Only a fork that counts its own turns asks for more. Its step is then a whole one.
        trainer.gradient_accumulation_steps = self._turns
        report("short_step", step=trainer.step, micro_batches=self._turns, mbs=self._mbs)
        yield from batches[count:]
