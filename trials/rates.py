"""How fast a device multiplies and copies, and how fast its links are. Every rank times at once."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from trials.devices.base import DTYPES, MIB, Device
from trials.rendezvous import Place

_REPEATS = 7


@dataclass(frozen=True)
class Rates:
    matmul_tflops: float  # in the device's default precision
    fp32_tflops: float
    memory_gb_s: float
    # None where there is no such link.
    link_gb_s: float | None
    link_latency_us: float | None
    network_gb_s: float | None
    network_latency_us: float | None


def measure_rates(device: Device, place: Place) -> Rates:
    is_gpu, where = device.torch_device.type == "cuda", device.torch_device
    # Large enough to reach the top rate, and small enough for any device.
    side, buffer = (4096, 128 * MIB) if is_gpu else (256, 4 * MIB)
    numbers = torch.zeros(buffer // 4, device=where)

    def seconds(call: Callable[[], object], times: int = 4) -> float:
        taken = []
        for _ in range(1 + _REPEATS):
            device.synchronize()
            start = time.perf_counter()
            for _ in range(times):
                call()
            device.synchronize()
            taken.append((time.perf_counter() - start) / times)
        return statistics.median(taken[1:])

    def tflops(dtype: torch.dtype) -> float:
        # Random, because zeros draw less power and so run at a higher clock.
        matrix = torch.randn(side, side, device=where, dtype=dtype)
        return 2 * side**3 / seconds(lambda: matrix @ matrix) / 1e12

    def link(groups: list[list[int]]) -> tuple[float | None, float | None]:
        """An all-reduce's bus bandwidth, and the latency of one of its hops."""
        size = len(groups[0])
        if size == 1:
            return None, None
        group, _ = dist.new_subgroups_by_enumeration(groups)
        small_s = seconds(lambda: dist.all_reduce(numbers[:size], group=group))
        large_s = seconds(lambda: dist.all_reduce(numbers, group=group), times=1)
        hops = 2 * (size - 1)
        return buffer * hops / size / max(
            large_s - small_s, large_s / 2
        ) / 1e9, small_s / hops * 1e6

    by_node = torch.arange(place.world_size).view(-1, place.ranks_per_node)
    inside, across = link(by_node.tolist()), link(by_node.T.tolist())
    copy = torch.empty_like(numbers)
    return Rates(
        tflops(DTYPES[device.default_precision]),
        tflops(torch.float32),
        2 * buffer / seconds(lambda: copy.copy_(numbers)) / 1e9,
        *inside,
        *across,
    )
