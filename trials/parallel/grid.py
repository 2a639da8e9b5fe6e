"""The rank grid and its process groups."""

from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from trials.config import Layout

# torch 2.13 renamed these two, and warns of the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class Axis:
    """One group of ranks that this rank belongs to. A group of one sends nothing."""

    ranks: tuple[int, ...]
    index: int
    group: dist.ProcessGroup

    @property
    def size(self) -> int:
        return len(self.ranks)

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def slice(self, tensor: Tensor) -> Tensor:
        """This rank's flat share of `tensor`, copied so that the whole can be freed."""
        return tensor.reshape(self.size, -1)[self.index].clone()

    def gather(self, share: Tensor) -> Tensor:
        """Every rank's flat `share`, end to end."""
        if self.size == 1:
            return share
        return self.gather_into(share.new_empty(self.size * share.numel()), share)

    def gather_into(self, whole: Tensor, share: Tensor) -> Tensor:
        _all_gather(whole, share, group=self.group)
        return whole

    def slice_along(self, whole: Tensor, dim: int) -> Tensor:
        return whole.chunk(self.size, dim)[self.index].clone(memory_format=torch.contiguous_format)

    def gather_along(self, share: Tensor, dim: int) -> Tensor:
        shares = self.gather(share.contiguous().view(-1)).view(self.size, *share.shape)
        return shares.movedim(0, dim).flatten(dim, dim + 1)

    def sum_and_slice_along(self, whole: Tensor, dim: int) -> Tensor:
        if self.size == 1:
            return whole
        shares = torch.unflatten(whole, dim, (self.size, -1)).movedim(dim, 0).contiguous()
        share = shares.new_empty(shares.shape[1:])
        _reduce_scatter(share.view(-1), shares.view(-1), group=self.group)
        return share

    def exchange(
        self, rows: Tensor, sent: list[int] | None = None, received: list[int] | None = None
    ) -> Tensor:
        """An all-to-all of rows: equal shares, or as many to and from each rank as are listed."""
        result = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group=self.group)
        return result


@dataclass(frozen=True)
class Grid:
    world: Axis
    dp_index: int
    mp: Axis
    pp: Axis
    cp: Axis
    data: Axis  # dp x cp: the ranks that hold the same weights, but for experts under ep
    ep: Axis  # a part of `data` that together holds every expert once
    expert_data: Axis | None  # the ranks that hold the same experts, under ep
    replica: Axis  # mp x pp: the ranks that together hold the model once
    ends: (
        Axis | None
    )  # the first and last stage, on those stages, when they differ and share a weight


def build_grid(layout: Layout, is_tied: bool, device: torch.device, timeout: timedelta) -> Grid:
    """mp varies fastest, then cp, as in Megatron, so that the busiest groups share a node."""
    rank, size = dist.get_rank(), dist.get_world_size()
    ranks_PDCM = torch.arange(size).view(layout.pp, layout.dp, layout.cp, layout.mp)
    ranks_PXEM = ranks_PDCM.view(layout.pp, -1, layout.ep, layout.mp)

    def connect(members: list[int], group: dist.ProcessGroup) -> Axis:
        axis = Axis(tuple(members), members.index(rank), group)
        # NCCL makes a group's buffers outside torch's allocator, and with NCCL_RUNTIME_CONNECT=0
        # at its first call. Have that happen now, not after torch's cache has taken the device.
        axis.sum_(torch.zeros(1, device=device))
        return axis

    @cache  # axes with the same members share a group, and so its buffers
    def axis_among(rows: tuple[tuple[int, ...], ...]) -> Axis | None:
        # Every rank must create every group, in one order.
        groups = [(list(row), dist.new_group(list(row), timeout=timeout)) for row in rows]
        return next((connect(row, group) for row, group in groups if rank in row), None)

    def rows_along(ranks: Tensor, *dims: int) -> tuple[tuple[int, ...], ...]:
        last = tuple(range(-len(dims), 0))
        return tuple(map(tuple, ranks.movedim(dims, last).flatten(last[0]).flatten(0, -2).tolist()))

    def axis_along(ranks: Tensor, *dims: int, is_shared: bool = True) -> Axis:
        axis = (axis_among if is_shared else axis_among.__wrapped__)(rows_along(ranks, *dims))
        assert axis is not None
        return axis

    assert dist.group.WORLD is not None
    has_ends = is_tied and layout.pp > 1
    return Grid(
        world=connect(list(range(size)), dist.group.WORLD),
        dp_index=rank // (layout.cp * layout.mp) % layout.dp,
        mp=axis_along(ranks_PDCM, 3),
        # Transfers stay in flight while other calls are made, so they need a group to themselves.
        pp=axis_along(ranks_PDCM, 0, is_shared=False),
        cp=axis_along(ranks_PDCM, 2),
        data=axis_along(ranks_PDCM, 1, 2, is_shared=False),  # DeepSpeed uses it on other streams
        ep=axis_along(ranks_PXEM, 2),
        expert_data=axis_along(ranks_PXEM, 1) if layout.ep > 1 else None,
        replica=axis_along(ranks_PDCM, 0, 3),
        ends=axis_among(rows_along(ranks_PDCM[[0, -1]], 0)) if has_ends else None,
    )
