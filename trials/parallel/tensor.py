"""Layers split over mp (Shoeybi et al. 2019, "Megatron-LM", section 3), and with sequence
parallelism (Korthikanti et al. 2022, section 4.2) the activations between them too."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trials.models.attention import AttentionCore
from trials.models.experts import Mixture
from trials.models.mlp import MLP
from trials.models.shape import Shape
from trials.models.transformer import Block
from trials.parallel.grid import Axis
from trials.parallel.transfers import SEQUENCE, spread_over, sum_over


class SplitModule(nn.Module):
    """A layer with parameters split over mp. The rest are the same on every mp rank."""

    split_dims: ClassVar[dict[str, int]]
    weight: Tensor

    def __init__(self, rows: int, columns: int, mp: Axis, *, bias: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, columns))
        self.bias = nn.Parameter(torch.empty(rows)) if bias else None
        self.mp = mp


class ColumnShard(SplitModule):
    """Gives this rank's share of the output features, and sends nothing."""

    split_dims: ClassVar = {"weight": 0, "bias": 0}

    def __init__(self, inputs: int, outputs: int, mp: Axis, *, bias: bool = False) -> None:
        super().__init__(outputs // mp.size, inputs, mp, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class ColumnLinear(ColumnShard):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(spread_over(self.mp, x))


class _GatheredLinear(torch.autograd.Function):
    """Keeps only this rank's part of the input, and gathers it again for the backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, mp: Axis) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.mp, ctx.has_bias = mp, bias is not None
        return F.linear(mp.gather_along(x, SEQUENCE), weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        of_x = ctx.mp.sum_and_slice_along(gradient @ weight, SEQUENCE)
        rows = gradient.flatten(0, -2)
        of_weight = rows.T @ ctx.mp.gather_along(x, SEQUENCE).flatten(0, -2)
        return of_x, of_weight, rows.sum(0) if ctx.has_bias else None, None


class SequenceColumnLinear(ColumnShard):
    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = _GatheredLinear.apply(x, self.weight, self.bias, self.mp)
        return y


class RowShard(SplitModule):
    """Takes this rank's share of the input features, and gives its part of the sum."""

    split_dims: ClassVar = {"weight": 1}

    def __init__(self, inputs: int, outputs: int, mp: Axis, *, bias: bool = False) -> None:
        super().__init__(outputs, inputs // mp.size, mp, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)


class RowLinear(RowShard):
    by_sequence = False

    def forward(self, x: Tensor) -> Tensor:
        y = sum_over(self.mp, super().forward(x), by_sequence=self.by_sequence)
        return y if self.bias is None else y + self.bias


class SequenceRowLinear(RowLinear):
    by_sequence = True


def split_block(block: Block, shape: Shape, mp: Axis, *, by_sequence: bool = False) -> None:
    if mp.size == 1:
        return
    column, row = (
        (SequenceColumnLinear, SequenceRowLinear) if by_sequence else (ColumnLinear, RowLinear)
    )
    attention, hidden, bias = block.attention, shape.hidden, shape.has_biases
    attention.qkv = column(hidden, shape.qkv_width, mp, bias=bias or shape.qkv_bias)
    # Each rank has other heads, so each must drop other scores.
    attention.core = AttentionCore(shape, f"{attention.core.place} of rank {mp.index}")
    attention.out = row(shape.heads * shape.head_size, hidden, mp, bias=bias)
    if by_sequence:
        for dropout in (block.attention_dropout, block.mlp_dropout):
            dropout.place += f" of rank {mp.index}"
    if isinstance(block.mlp, Mixture):  # one sum for all of its experts
        block.mlp.register_forward_pre_hook(
            lambda _, x: spread_over(mp, *x, by_sequence=by_sequence)
        )
        block.mlp.register_forward_hook(lambda _, x, y: sum_over(mp, y, by_sequence=by_sequence))
    for mlp in (module for module in block.mlp.modules() if isinstance(module, MLP)):
        up, out = (column, row) if mlp is block.mlp else (ColumnShard, RowShard)
        mlp.up = up(hidden, shape.up_width, mp, bias=bias)
        mlp.out = out(shape.ffn, hidden, mp, bias=bias)


def sum_partial_gradients(block: Block, mp: Axis, *, by_sequence: bool) -> None:
    """Of unsplit parameters that see only a rank's own tokens, heads or share of the experts.

    It is done as each gradient appears, because ZeRO takes it away inside the backward.
    """
    for name, parameter in block.named_parameters():
        is_partial = by_sequence or name.startswith(("attention.q_", "attention.k_", "mlp.router"))
        if mp.size > 1 and is_partial and not vars(parameter)["model_parallel"]:
            parameter.register_hook(lambda gradient: mp.sum_(gradient.clone()))
