"""Communication inside the graph: each call with the call that its gradient needs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trials.parallel.grid import Axis

SEQUENCE = 1  # the dimension
Call = Callable[[Tensor], Tensor]


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Call, backward: Call) -> Tensor:
        ctx.backward_call = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.backward_call(gradient), None, None


def paired(x: Tensor, forward: Call, backward: Call) -> Tensor:
    y: Tensor = _Paired.apply(x, forward, backward)
    return y


def spread_over(mp: Axis, x: Tensor, *, by_sequence: bool = False) -> Tensor:
    """The whole input, for ranks that will each do a part of the work on it."""
    if mp.size == 1:
        return x
    if by_sequence:
        return paired(
            x, *(partial(c, dim=SEQUENCE) for c in (mp.gather_along, mp.sum_and_slice_along))
        )
    return paired(x, _unchanged, lambda gradient: mp.sum_(gradient.contiguous()))


def sum_over(mp: Axis, x: Tensor, *, by_sequence: bool = False) -> Tensor:
    """The sum of fresh partial results: in place, or this rank's part of its sequence."""
    if mp.size == 1:
        return x
    if by_sequence:
        return paired(
            x, *(partial(c, dim=SEQUENCE) for c in (mp.sum_and_slice_along, mp.gather_along))
        )
    return paired(x, mp.sum_, _unchanged)


def split_sequence(mp: Axis, x: Tensor) -> Tensor:
    return paired(x, *(partial(call, dim=SEQUENCE) for call in (mp.slice_along, mp.gather_along)))


def join_sequence(mp: Axis, x: Tensor) -> Tensor:
    return paired(x, *(partial(call, dim=SEQUENCE) for call in (mp.gather_along, mp.slice_along)))


def _unchanged(x: Tensor) -> Tensor:
    return x
