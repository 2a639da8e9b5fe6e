import ctypes
import os
import resource
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from trials.config import Precision
from trials.devices.base import MIB, Peak

_M_MMAP_THRESHOLD = -3  # from glibc's malloc.h


class _TensorBytes(TorchDispatchMode):
    """Counts the storage of every tensor that an operator returns, until it is freed."""

    supports_higher_order_operators = True  # which a compiled checkpoint calls

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._live = 0
        self._sizes: dict[int, int] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise `torch.compile` runs eagerly under this mode."""
        return True

    def __torch_dispatch__(
        self,
        func: Any,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        for output in result if isinstance(result, tuple | list) else (result,):
            if isinstance(output, torch.Tensor) and output.is_cpu:
                self._count(output.untyped_storage())
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()
        if key not in self._sizes:
            weakref.finalize(storage, self._release, key)
        growth = size - self._sizes.get(key, 0)
        self._sizes[key] = size
        self._live += growth
        self.peak = max(self.peak, self._live)

    def _release(self, key: int) -> None:
        size = self._sizes.pop(key)
        self._live -= size


class Cpu:
    backend = "gloo"
    name = "cpu"

    def __init__(self) -> None:
        self.torch_device = torch.device("cpu")
        self.memory_mib: float | None = None
        self.default_precision: Precision = "fp32"
        self._tensors = _TensorBytes()
        # Where ranks outnumber cores, gloo's I/O thread preempts the thread whose lock it then
        # spins on. Batch scheduling has no such preemption.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    def synchronize(self) -> None:
        """CPU operators return when they are done."""

    @contextmanager
    def capped(self, memory_mib: float) -> Iterator[None]:
        """Caps the growth of the process's data, which is a little more than its tensors."""
        # Mapping each tensor alone returns it to the system when freed, so holes do not count.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 64 * 1024)
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        limit = _data_bytes() + int(memory_mib * MIB)
        if soft != resource.RLIM_INFINITY:
            limit = min(limit, soft)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
        try:
            yield
        finally:  # leaves room to report the failure
            resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))

    @contextmanager
    def watching_memory(self) -> Iterator[None]:
        # Compiled code allocates through this shortcut, which no dispatch mode sees.
        guards = vars(torch._C._dynamo.guards)
        shortcut, guards["_empty_strided_cpu"] = guards["_empty_strided_cpu"], _empty_strided
        try:
            with self._tensors:
                yield
        finally:
            guards["_empty_strided_cpu"] = shortcut

    def peak(self) -> Peak:
        peak_mib = self._tensors.peak / MIB
        return Peak(allocated_mib=peak_mib, reserved_mib=peak_mib)  # there is no cache to reserve

    def context_mib(self) -> float:
        return 0.0


def _empty_strided(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device="cpu")


def _data_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmData:")[2].split()[0]) * 1024
