"""The MLP, plain or gated."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trials.models.shape import Shape


class _Gate(torch.autograd.Function):
    """SwiGLU (Shazeer 2020) on pairs of neighbouring units. It keeps only its input."""

    @staticmethod
    def forward(ctx: Any, pairs: Tensor) -> Tensor:
        ctx.save_for_backward(pairs)
        return F.silu(pairs[..., ::2]).mul_(pairs[..., 1::2])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (pairs,) = ctx.saved_tensors
        gate, result = pairs[..., ::2], torch.empty_like(pairs)
        torch.mul(gradient, pairs[..., 1::2], out=result[..., ::2])
        result[..., ::2] = torch.ops.aten.silu_backward(result[..., ::2], gate)
        torch.mul(gradient, F.silu(gate), out=result[..., 1::2])
        return result


class SwiGLU(nn.Module):
    def forward(self, pairs: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # it cannot trace _Gate's writes, and fuses this itself
            return F.silu(pairs[..., ::2]) * pairs[..., 1::2]
        gated: Tensor = _Gate.apply(pairs)
        return gated


class MLP(nn.Module):
    def __init__(self, up: nn.Module, activation: nn.Module, out: nn.Module) -> None:
        super().__init__()
        self.up = up
        self.activation = activation
        self.out = out

    @classmethod
    def of(cls, shape: Shape) -> "MLP":
        gelu = nn.GELU(approximate="tanh" if shape.arch == "gpt" else "none")
        return cls(
            nn.Linear(shape.hidden, shape.up_width, bias=shape.has_biases),
            SwiGLU() if shape.arch == "llama" else gelu,
            nn.Linear(shape.ffn, shape.hidden, bias=shape.has_biases),
        )

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.out(self.activation(self.up(x)))
        return y
