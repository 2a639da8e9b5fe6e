"""Devices, seen from outside. NVML reads a GPU without initialising CUDA, so ranks can still be
forked afterwards."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import psutil
import pynvml

_MIB = 2**20


@dataclass(frozen=True)
class Gpu:
    name: str  # as CUDA_VISIBLE_DEVICES has it
    handle: object

    @property
    def model(self) -> str:
        return str(pynvml.nvmlDeviceGetName(self.handle))

    def used_mib(self) -> float:
        """Without what the driver keeps for itself, where the driver can tell."""
        with suppress(pynvml.NVMLError):
            return (
                int(pynvml.nvmlDeviceGetMemoryInfo(self.handle, pynvml.nvmlMemory_v2).used) / _MIB
            )
        with suppress(pynvml.NVMLError):
            return int(pynvml.nvmlDeviceGetMemoryInfo(self.handle).used) / _MIB
        return 0

    def occupant(self, most_mib: float) -> str | None:
        if (used_mib := self.used_mib()) <= most_mib:
            return None
        pids = []
        with suppress(pynvml.NVMLError):
            pids = [str(p.pid) for p in pynvml.nvmlDeviceGetComputeRunningProcesses(self.handle)]
        by = f" by process {', '.join(pids)}" if pids else ""
        return f"GPU {self.name} has {used_mib:,.0f} MiB in use{by}"


def visible_gpus(listed: str | None) -> list[Gpu]:
    """`listed` is CUDA_VISIBLE_DEVICES. Without NVML there are none to read."""
    with suppress(pynvml.NVMLError):
        if listed != "":
            pynvml.nvmlInit()
            names = listed.split(",") if listed else map(str, range(pynvml.nvmlDeviceGetCount()))
            return [Gpu(name, _handle(name)) for name in names]
    return []


def occupant(gpus: Sequence[Gpu], most_mib: float) -> str | None:
    return next(filter(None, (gpu.occupant(most_mib) for gpu in gpus)), None)


class MemoryWatch:
    """The fullest rank's memory, for trainers that print none or print it early."""

    def __init__(self) -> None:
        self._listed = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        self._gpus = visible_gpus(self._listed)

    def used_mib(self, ranks: Iterable[int]) -> float:
        """On a GPU, all that is in use there. On CPU, the resident size of a rank's processes."""
        if self._listed:
            return max((gpu.used_mib() for gpu in self._gpus), default=0)
        return max(map(_resident_bytes, ranks), default=0) / _MIB


def _handle(name: str) -> object:
    if name.isdecimal():
        return pynvml.nvmlDeviceGetHandleByIndex(int(name))
    return pynvml.nvmlDeviceGetHandleByUUID(name)


def _resident_bytes(pid: int) -> int:
    """The largest process: a prefix is small, and data workers share their parent's pages."""
    with suppress(psutil.Error):
        rank = psutil.Process(pid)
        return int(max(each.memory_info().rss for each in (rank, *rank.children(recursive=True))))
    return 0
