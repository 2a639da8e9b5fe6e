"""AdamW for the experts under ep, which are shared by other ranks than the rest of the model.

DeepSpeed's own support is tied to its MoE layer, and averages the experts' gradient norms where it
should add their squares. Under any ZeRO stage, the optimizer's state here is split as in ZeRO 1.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trials.parallel.grid import Grid


class ExpertOptimizer:
    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        grid: Grid,
        make: Callable[[Tensor], torch.optim.Optimizer],
        *,
        is_split: bool,
    ) -> None:
        assert grid.expert_data is not None
        self._grid, self._twins = grid, grid.expert_data
        self._parts = self._twins.size if is_split else 1
        size = -(-sum(each.numel() for each in parameters) // self._parts) * self._parts
        self._weights, self._gradients = (parameters[0].new_zeros(size) for _ in range(2))
        start = 0
        for parameter in parameters:
            span = slice(start, start := start + parameter.numel())
            parameter.data = self._weights[span].view_as(parameter).copy_(parameter.data)
            parameter.grad = self._gradients[span].view_as(parameter)
        self._master = self._own(self._weights).float()  # in fp32, the weights themselves
        self.optimizer = make(self._master)
        self.norm = torch.zeros((), device=self._master.device)

    def reduce(self) -> None:
        """Sets `norm`: that of all the experts' gradients, with the loss scale still in it."""
        self._twins.sum_(self._gradients.div_(self._grid.data.size))
        own = torch.linalg.vector_norm(self._own(self._gradients), dtype=torch.float32)
        self.norm = (self._grid.world.sum_(own.square()) * self._parts / self._twins.size).sqrt()

    @torch.no_grad()
    def step(self, factor: float | None) -> None:
        """The gradients are multiplied by `factor`. None skips the step."""
        if factor is not None:
            self._master.grad = self._own(self._gradients).float().mul_(factor)
            self.optimizer.step()
            self._master.grad = None
            self._publish()
        self._gradients.zero_()

    def state(self) -> dict[str, Any]:
        return {"master": self._master, "optimizer": self.optimizer.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        self._master.copy_(state["master"])
        self.optimizer.load_state_dict(state["optimizer"])
        self._publish()

    def _own(self, whole: Tensor) -> Tensor:
        return whole.chunk(self._parts)[self._twins.index % self._parts]

    def _publish(self) -> None:
        own = self._own(self._weights).copy_(self._master)
        if self._parts > 1:
            self._twins.gather_into(self._weights, own)
