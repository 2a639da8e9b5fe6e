"""A stage's transfers to and from its pipeline neighbours."""

import math
from collections import deque
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from trials.parallel.grid import Axis
from trials.parallel.schedule import Tick, Work

# Waiting for a send at once would tie a stage to its slower neighbour. Waiting this much later
# costs no time, and still bounds the buffers in flight.
SETTLE_TICKS = 4
_NOISE = 0.02


class _Posted:
    """Holds buffers until their call is done. gloo hangs if a call is waited for twice."""

    def __init__(self, call: dist.Work, buffers: Sequence[Tensor]) -> None:
        self._pending: tuple[dist.Work, Sequence[Tensor]] | None = (call, buffers)

    def wait(self) -> None:
        if self._pending is not None:
            self._pending[0].wait()
            self._pending = None


class Links:
    """With `scatter_over`, each mp rank sends a slice and the receivers gather the whole."""

    def __init__(
        self,
        pp: Axis,
        scatter_over: Axis | None,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        *,
        is_rehearsal: bool = False,
    ) -> None:
        self._pp, self._scatter_over, self._is_rehearsal = pp, scatter_over, is_rehearsal
        self._shape, self._dtype, self._device = shape, dtype, device
        self._outbox: dict[Work, Tensor] = {}
        self._inbox: dict[Work, tuple[Tensor, _Posted]] = {}
        self._in_flight: deque[list[_Posted]] = deque()

    def greet(self, neighbours: Sequence[int]) -> None:
        """Open the links. NCCL needs a group's first batched call made by all of its ranks."""
        sends = [(peer, self._buffer(1).zero_()) for peer in neighbours]
        for posted in self._post(sends, [(peer, self._buffer(1)) for peer in neighbours]):
            posted.wait()

    def put(self, consumer: Work, tensor: Tensor) -> None:
        scatter_over = self._scatter_over
        self._outbox[consumer] = scatter_over.slice(tensor) if scatter_over else tensor.reshape(-1)

    def take(self, consumer: Work) -> Tensor:
        flat, posted = self._inbox.pop(consumer)
        posted.wait()
        return (self._scatter_over.gather(flat) if self._scatter_over else flat).view(self._shape)

    def exchange(self, tick: Tick) -> None:
        size = math.prod(self._shape) // (self._scatter_over.size if self._scatter_over else 1)
        sends = [(peer, self._outbox.pop(consumer)) for peer, consumer in tick.sends]
        receives = [(peer, self._buffer(size)) for peer, _ in tick.receives]
        posted = self._post(sends, receives)
        for index, (_, consumer) in enumerate(tick.receives):
            self._inbox[consumer] = (receives[index][1], posted[index])
        self._in_flight.append(posted)
        self.settle(keep=SETTLE_TICKS - 1)

    def settle(self, keep: int = 0) -> None:
        while len(self._in_flight) > keep:
            for posted in self._in_flight.popleft():
                posted.wait()

    def _buffer(self, size: int) -> Tensor:
        buffer = torch.empty(size, dtype=self._dtype, device=self._device)
        # A fake receive writes nothing. Zeros would cost fp16 a skipped step, and noise does not.
        return buffer.normal_(std=_NOISE) if self._is_rehearsal else buffer

    def _post(
        self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]
    ) -> list[_Posted]:
        """One batched call. Returns a handle for each transfer, the receives first."""
        ops = [
            dist.P2POp(call, tensor, self._pp.ranks[peer], self._pp.group)
            for call, transfers in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in transfers
        ]
        if self._is_rehearsal:  # torch 2.6's fake group takes no batch of CUDA tensors
            calls = [op.op(op.tensor, op.peer, op.group) for op in ops]
        else:
            calls = dist.batch_isend_irecv(ops) if ops else []
        if len(calls) == len(ops):
            return [_Posted(call, [op.tensor]) for call, op in zip(calls, ops, strict=True)]
        (coalesced,) = calls  # NCCL answers a whole batch with one handle
        return [_Posted(coalesced, [op.tensor for op in ops])] * len(ops)
