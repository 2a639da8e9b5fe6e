"""The pipeline schedule, as data: what each stage computes and exchanges at each tick.

Each stage follows its (interleaved) 1F1B order from Narayanan et al. 2021, "Efficient
Large-Scale Language Model Training on GPU Clusters", section 2.2. The orders are then laid on
one clock, and both ends of a transfer post it at the same tick. That is what makes the
schedule safe on NCCL, which matches sends to receives by order alone.
"""

from collections import deque
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

# A backward costs about two forwards. A clock that counted them alike would order the transfers
# so that interleaved stages wait on each other, by up to 8% of the step at pp 16.
BACKWARD_TICKS = 2


class Work(NamedTuple):
    """One pass of one micro-batch through one chunk. Chunks count along the whole model."""

    backward: bool
    chunk: int
    micro_batch: int


class Transfer(NamedTuple):
    """A tensor that goes to, or comes from, stage `peer`, as the input of `consumer`."""

    peer: int
    consumer: Work


@dataclass(frozen=True)
class Tick:
    """A stage does `work`, then posts all of its transfers in one batched call."""

    work: Work | None
    sends: tuple[Transfer, ...]
    receives: tuple[Transfer, ...]


@dataclass(frozen=True)
class Schedule:
    stages: int
    interleave: int
    micro_batches: int

    def __post_init__(self) -> None:
        if self.interleave > 1 and (self.stages == 1 or self.micro_batches % self.stages):
            raise ValueError(
                f"interleave {self.interleave} needs pp above 1 and a multiple of pp "
                f"micro-batches; got pp {self.stages} and {self.micro_batches} micro-batches"
            )

    @property
    def chunks(self) -> int:
        return self.stages * self.interleave

    def order(self, stage: int) -> list[Work]:
        """A stage's work in order: warm-up forwards, one forward one backward, the rest."""
        total = self.micro_batches * self.interleave
        later_stages = self.stages - stage - 1
        warm_up = later_stages
        if self.interleave > 1:
            warm_up = 2 * later_stages + (self.interleave - 1) * self.stages
        warm_up = min(warm_up, total)
        order = [self._nth(stage, n, backward=False) for n in range(warm_up)]
        for n in range(total):
            if warm_up + n < total:
                order.append(self._nth(stage, warm_up + n, backward=False))
            order.append(self._nth(stage, n, backward=True))
        return order

    def ticks(self, stage: int) -> list[Tick]:
        """The stage's share of the clock. Every stage gets the same number of ticks."""
        ticks = []
        for ending in self._clock:
            sends, receives = [], []
            for source, work in ending.items():
                consumer = self.consumer(work)
                if consumer is None:
                    continue
                target = consumer.chunk % self.stages
                if source == stage:
                    sends.append(Transfer(target, consumer))
                elif target == stage:
                    receives.append(Transfer(source, consumer))
            ticks.append(Tick(ending.get(stage), tuple(sends), tuple(receives)))
        return ticks

    def neighbours(self, stage: int) -> list[int]:
        """The stages that this one ever exchanges with. Interleaving closes the ring."""
        around = {stage - 1, stage + 1}
        if self.interleave > 1:
            around = {peer % self.stages for peer in around}
        return sorted(peer for peer in around if 0 <= peer < self.stages)

    def consumer(self, work: Work) -> Work | None:
        """The work in the neighbouring chunk that takes this one's output."""
        chunk = work.chunk + (-1 if work.backward else 1)
        return work._replace(chunk=chunk) if 0 <= chunk < self.chunks else None

    def needs_transfer(self, work: Work) -> bool:
        return work.chunk != (self.chunks - 1 if work.backward else 0)

    def _nth(self, stage: int, n: int, *, backward: bool) -> Work:
        # Micro-batches go through in rounds of `stages`, each round visiting every chunk.
        round_number, place = divmod(n, self.chunks)
        lap, offset = divmod(place, self.stages)
        if backward:
            lap = self.interleave - 1 - lap
        return Work(backward, lap * self.stages + stage, round_number * self.stages + offset)

    @cached_property
    def _clock(self) -> list[dict[int, Work]]:
        """For each tick, the work that ends in it. Work starts once its input is delivered."""
        queues = [deque(self.order(stage)) for stage in range(self.stages)]
        delivered: set[Work | None] = set()
        ends_at: dict[int, int] = {}
        clock: list[dict[int, Work]] = []
        while any(queues):
            now = len(clock)
            for stage, queue in enumerate(queues):
                idle = bool(queue) and stage not in ends_at
                if idle and (queue[0] in delivered or not self.needs_transfer(queue[0])):
                    ends_at[stage] = now + (BACKWARD_TICKS - 1 if queue[0].backward else 0)
            if not ends_at:
                raise RuntimeError(f"{self} cannot make progress")
            ending = {s: queues[s].popleft() for s in sorted(ends_at) if ends_at[s] == now}
            for stage, work in ending.items():
                del ends_at[stage]
                delivered.add(self.consumer(work))
            clock.append(ending)
        return clock
