"""Runs one stage's share of the schedule through the engine."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from trials.data.batches import MicroBatch
from trials.parallel.links import Links
from trials.parallel.schedule import Schedule, Work
from trials.parallel.stage import Stage


class Passes(Protocol):
    @property
    def loss_scale(self) -> float: ...

    def forward(self, chunk: int, x: Tensor | None, batch: MicroBatch) -> Tensor: ...

    def backward(self, root: Tensor, *, is_last: bool) -> None: ...

    def close_experts(self) -> Tensor | float:
        """Reduces the gradients of experts under ep. Gives 0, or not a number on an overflow."""


class _Inlet(torch.autograd.Function):
    """Brings a received tensor into the graph. Unlike a leaf, it does not keep it alive."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, take: Callable[[], Tensor], put: Callable[[Tensor], None]
    ) -> Tensor:
        ctx.put = put
        return take()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.put(gradient)
        return None, None, None


class _Outlet(torch.autograd.Function):
    """A scalar whose backward gives `output` the gradient from `take`, whatever comes in.

    DeepSpeed wants a scalar, and may scale it as if it were the loss. Ignoring that is what
    applies the fp16 loss scale exactly once, on every stage and under every ZeRO stage.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, take: Callable[[], Tensor]) -> Tensor:
        ctx.take = take
        return output.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.take(), None


def _root(output: Tensor, gradient: Callable[[], Tensor]) -> Tensor:
    root: Tensor = _Outlet.apply(output, gradient)
    return root


class Pipeline:
    def __init__(
        self,
        schedule: Schedule,
        stage: Stage,
        passes: Passes,
        links: Links,
        device: torch.device,
    ) -> None:
        self._schedule, self._passes, self._links, self._stage = schedule, passes, links, stage
        self._ticks = schedule.ticks(stage.grid.pp.index)
        self._anchor = torch.zeros((), device=device, requires_grad=True)
        self._loss = torch.zeros((), device=device)
        self._roots: dict[Work, Tensor] = {}
        links.greet(schedule.neighbours(stage.grid.pp.index))

    def accumulate_gradients(self, batches: Sequence[MicroBatch]) -> Tensor:
        """Returns this rank's mean loss, which is 0 on all stages but the last."""
        self._loss.zero_()
        if self._stage.tied:
            self._stage.tied.begin_step()
        needs_closing = self._schedule.stages > 1 or bool(self._stage.spread_experts)
        for tick in self._ticks:
            if tick.work and tick.work.backward:
                is_last = not needs_closing and tick is self._ticks[-1]
                self._passes.backward(self._roots.pop(tick.work), is_last=is_last)
            elif tick.work:
                self._forward(tick.work, batches[tick.work.micro_batch])
            self._links.exchange(tick)
        self._links.settle()
        if needs_closing:
            self._passes.backward(self._closing_root(), is_last=True)
        return self._loss / len(batches)

    def _closing_root(self) -> Tensor:
        """One more backward, because the last is where DeepSpeed reduces over dp.

        In the schedule's own last backward, that would hold up the gradient that the stage
        before is waiting for. At the two ends, it also brings in the tied embedding's gradient.
        And it is how an overflow in experts, which DeepSpeed does not see, comes to its notice.
        """
        overflow = self._passes.close_experts()
        if tied := self._stage.tied:
            return _root(tied.weight, lambda: tied.summed_gradient().add_(overflow))
        smallest = min(self._stage.parameters(), key=Tensor.numel)
        return _root(smallest, lambda: torch.zeros_like(smallest).add_(overflow))

    def _forward(self, work: Work, batch: MicroBatch) -> None:
        links, backward = self._links, work._replace(backward=True)
        x = None
        if earlier := self._schedule.consumer(backward):
            x = _Inlet.apply(self._anchor, partial(links.take, work), partial(links.put, earlier))
        output = self._passes.forward(work.chunk, x, batch)
        if later := self._schedule.consumer(work):
            links.put(later, output.detach())
            gradient = partial(links.take, backward)
        else:
            self._loss += output.detach()
            weight = self._passes.loss_scale / self._schedule.micro_batches
            gradient = partial(torch.full_like, self._loss, weight)
        self._roots[backward] = _root(output, gradient)
