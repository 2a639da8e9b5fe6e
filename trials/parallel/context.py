"""Context parallelism (Jacobs et al. 2023, "DeepSpeed Ulysses").

Each rank has a part of every sequence. For the attention it trades that for a part of the heads,
so the kernel is the usual causal one and every rank has the same work.
"""

import math
from functools import partial

from torch import Tensor, nn

from trials.models.transformer import Block
from trials.parallel.grid import Axis
from trials.parallel.transfers import paired

_HEADS, _LENGTH = 2, 1  # of BLHK, which is how the kernels like their memory


def _traded(cp: Axis, split: int, join: int, x: Tensor) -> Tensor:
    shares = cp.exchange(x.unflatten(split, (cp.size, -1)).movedim(split, 0))
    return shares.movedim(0, join).flatten(join, join + 1)


class _WholeSequenceCore(nn.Module):
    def __init__(self, core: nn.Module, cp: Axis) -> None:
        super().__init__()
        self.core, self._size = core, cp.size
        self._to_heads = partial(_traded, cp, _HEADS, _LENGTH)
        self._to_sequence = partial(_traded, cp, _LENGTH, _HEADS)

    def forward(self, q_BHLK: Tensor, k_BGLK: Tensor, v_BGLK: Tensor, seed: int) -> Tensor:
        y_BLHK = self.core(*map(self._with_whole_sequence, (q_BHLK, k_BGLK, v_BGLK)), seed)
        return paired(y_BLHK.transpose(1, 2), self._to_sequence, self._to_heads).transpose(1, 2)

    def _with_whole_sequence(self, x_BHLK: Tensor) -> Tensor:
        x_BLHK = x_BHLK.transpose(1, 2)
        if (copies := self._size // math.gcd(self._size, x_BLHK.shape[_HEADS])) > 1:
            x_BLHK = x_BLHK.repeat_interleave(copies, _HEADS)  # too few KV heads to go round
        return paired(x_BLHK, self._to_heads, self._to_sequence).transpose(1, 2)


def split_context(block: Block, seq: int, cp: Axis) -> None:
    if cp.size > 1:
        block.attention.first_position = cp.index * seq // cp.size
        block.attention.core = _WholeSequenceCore(block.attention.core, cp)
