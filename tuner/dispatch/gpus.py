"""The fullest rank's memory, seen from outside, for trainers that print none or print it early."""

import os
from collections.abc import Iterable
from contextlib import suppress

import psutil
import pynvml

_MIB = 2**20


class MemoryWatch:
    """NVML reads a GPU without initialising CUDA, so ranks can still be forked afterwards."""

    def __init__(self) -> None:
        self._names = [
            name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name
        ]
        self._gpus = []
        with suppress(
            pynvml.NVMLError
        ):  # then there is no figure, which is better than a wrong one
            if self._names:
                pynvml.nvmlInit()
            self._gpus = [_handle(name) for name in self._names]

    def used_mib(self, ranks: Iterable[int]) -> float:
        """On a GPU, all that is in use there. On CPU, the resident size of a rank's processes."""
        if not self._names:
            return max(map(_resident_bytes, ranks), default=0) / _MIB
        with suppress(pynvml.NVMLError):
            return (
                max(
                    (int(pynvml.nvmlDeviceGetMemoryInfo(gpu).used) for gpu in self._gpus), default=0
                )
                / _MIB
            )
        return 0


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
