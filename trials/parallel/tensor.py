"""Tensor parallelism (Shoeybi et al. 2019, "Megatron-LM", section 3): layers split over mp."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trials.models.gpt import AttentionCore, Block, GPTShape
from trials.parallel.grid import Axis


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mp: Axis) -> Tensor:
        ctx.mp = mp
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.mp.sum_(gradient.contiguous()), None


class _SumOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mp: Axis) -> Tensor:
        return mp.sum_(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def sum_over(mp: Axis, x: Tensor) -> Tensor:
    """Sum a fresh partial result over the mp ranks, in place."""
    total: Tensor = _SumOutput.apply(x, mp) if mp.size > 1 else x
    return total


class SplitModule(nn.Module):
    """A layer with parameters split over mp. The rest are the same on every mp rank."""

    split_dims: ClassVar[dict[str, int]]
    weight: Tensor

    def __init__(self, rows: int, columns: int, mp: Axis) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, columns))
        self.mp = mp


class ColumnLinear(SplitModule):
    """Takes the whole input and gives this rank's share of the output features."""

    split_dims: ClassVar = {"weight": 0, "bias": 0}

    def __init__(self, inputs: int, outputs: int, mp: Axis, *, bias: bool = True) -> None:
        super().__init__(outputs // mp.size, inputs, mp)
        self.bias = nn.Parameter(torch.empty(outputs // mp.size)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        if self.mp.size > 1:
            x = _SumGradient.apply(x, self.mp)
        return F.linear(x, self.weight, self.bias)


class RowLinear(SplitModule):
    """Takes this rank's share of the input features and gives the whole output."""

    split_dims: ClassVar = {"weight": 1}

    def __init__(self, inputs: int, outputs: int, mp: Axis) -> None:
        super().__init__(outputs, inputs // mp.size, mp)
        self.bias = nn.Parameter(torch.empty(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return sum_over(self.mp, F.linear(x, self.weight)) + self.bias


def split_block(block: Block, shape: GPTShape, mp: Axis) -> None:
    if mp.size == 1:
        return
    attention, mlp = block.attention, block.mlp
    attention.qkv = ColumnLinear(shape.hidden, 3 * shape.hidden, mp)
    # Each rank has other heads, so each must drop other scores.
    attention.core = AttentionCore(shape.dropout, f"{attention.core.place} of rank {mp.index}")
    attention.out = RowLinear(shape.hidden, shape.hidden, mp)
    mlp.up = ColumnLinear(shape.hidden, shape.ffn, mp)
    mlp.out = RowLinear(shape.ffn, shape.hidden, mp)
