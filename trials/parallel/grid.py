"""The rank grid and its process groups."""

from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from trials.config import Layout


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
        whole = share.new_empty(self.size * share.numel())
        dist.all_gather_single(whole, share, group=self.group)
        return whole


@dataclass(frozen=True)
class Grid:
    world: Axis
    dp: Axis
    mp: Axis
    pp: Axis
    replica: Axis  # mp x pp: the ranks that together hold the model once
    ends: Axis | None  # the first and last stage, on those stages, when they differ


def build_grid(layout: Layout, device: torch.device, timeout: timedelta) -> Grid:
    """mp varies fastest, as in Megatron, so that an mp group shares a node."""
    rank, size = dist.get_rank(), dist.get_world_size()
    ranks_PDM = torch.arange(size).view(layout.pp, layout.dp, layout.mp)

    def connect(members: list[int], group: dist.ProcessGroup) -> Axis:
        axis = Axis(tuple(members), members.index(rank), group)
        # NCCL makes a group's buffers at its first call, outside torch's allocator. Have that
        # happen now, not after torch's cache has taken the device.
        axis.sum_(torch.zeros(1, device=device))
        return axis

    def axis_among(rows: Tensor) -> Axis | None:
        # Every rank must create every group, in one order.
        groups = [(row, dist.new_group(row, timeout=timeout)) for row in rows.tolist()]
        return next((connect(row, group) for row, group in groups if rank in row), None)

    def axis_along(*dims: int) -> Axis:
        last = tuple(range(-len(dims), 0))
        axis = axis_among(ranks_PDM.movedim(dims, last).flatten(last[0]).flatten(0, -2))
        assert axis is not None
        return axis

    assert dist.group.WORLD is not None
    return Grid(
        world=connect(list(range(size)), dist.group.WORLD),
        dp=axis_along(1),
        mp=axis_along(2),
        pp=axis_along(0),
        replica=axis_along(0, 2),
        ends=axis_among(ranks_PDM[[0, -1]].flatten(1).T) if layout.pp > 1 else None,
    )
