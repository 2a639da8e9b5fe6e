"""Finding a node's GPUs and reading their memory through NVML.

NVML does not initialise CUDA, so ranks can still be forked afterwards.
"""

import ctypes
import os
import subprocess
import sys
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path

import psutil
import pynvml

from tuner.errors import InputError

_MIB = 2**20
_AMD_DRIVER = Path("/dev/kfd")
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "PE_HOSTFILE")


@dataclass(frozen=True)
class Occupant:
    """A description of what is using a GPU's memory."""

    text: str
    may_leave: bool  # no live process owns the memory, as while a killed one is still freeing it

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Gpu:
    """One GPU or MIG slice, with its NVML handle."""

    name: str  # its index or UUID, as in CUDA_VISIBLE_DEVICES
    handle: object

    @property
    def model(self) -> str:
        """The GPU's product name."""
        return str(pynvml.nvmlDeviceGetName(self.handle))

    @property
    def is_exclusive(self) -> bool:
        """True if its compute mode keeps a second process out."""
        with suppress(pynvml.NVMLError):
            mode = pynvml.nvmlDeviceGetComputeMode(self.handle)
            return bool(mode != pynvml.NVML_COMPUTEMODE_DEFAULT)
        return False

    @property
    def is_numa_node(self) -> bool:
        """True if Linux manages its memory, as on a GH200 or GB200, and keeps free pages in it."""
        with suppress(pynvml.NVMLError, AttributeError):  # older drivers and bindings lack the call
            pynvml.nvmlDeviceGetNumaNodeId(self.handle)
            return True
        return "GH200" in self.model

    def used_mib(self) -> float:
        """Returns the MiB in use, without the driver's reserve where it is reported separately.

        Where NVML's total counts Linux's pages, or is missing as on a GB10, it sums the processes.
        """
        for version in (pynvml.nvmlMemory_v2, None):
            with suppress(pynvml.NVMLError):
                if not self.is_numa_node:
                    return int(pynvml.nvmlDeviceGetMemoryInfo(self.handle, version).used) / _MIB
        return sum(held for _, held in self._processes()) / _MIB

    def _processes(self) -> list[tuple[int, int]]:
        """Each process's id, and the bytes that it holds: 0 where NVML cannot tell."""
        with suppress(pynvml.NVMLError):
            running = pynvml.nvmlDeviceGetComputeRunningProcesses(self.handle)
            return [(each.pid, each.usedGpuMemory or 0) for each in running]
        return []

    def occupant(self, most_mib: float) -> Occupant | None:
        """Returns what is using this GPU, if more than `most_mib` MiB are in use."""
        if (used_mib := self.used_mib()) <= most_mib:
            return None
        pids = [pid for pid, _ in self._processes()]
        by = f" by process {', '.join(map(str, pids))}" if pids else ""
        text = f"GPU {self.name} has {used_mib:,.0f} MiB in use{by}"
        return Occupant(text, may_leave=all(map(_is_exiting, pids)))


def visible_gpus(listed: str | None) -> list[Gpu]:
    """Returns the GPUs in `listed`, a value of CUDA_VISIBLE_DEVICES, or all if it is None.

    Without NVML the list is empty.
    """
    found: list[Gpu] = []
    with suppress(pynvml.NVMLError, LookupError):  # as in CUDA, the list ends at a bad entry
        if listed != "":
            pynvml.nvmlInit()
            for name in _names(listed) if listed else map(str, range(pynvml.nvmlDeviceGetCount())):
                found.append(Gpu(name, _handle(name)))
    return found


def offered_gpus(chosen: Sequence[str]) -> list[str]:
    """Returns the indices or UUIDs of this machine's GPUs that ranks may use, in order.

    `chosen` are the GPUs that the user's command asks for, if any. Raises `InputError` if the
    scheduler's job was not given them, or if the GPUs are AMD's.
    """
    listed, is_job = os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.keys() & _JOB_VARIABLES
    if _AMD_DRIVER.exists() and not visible_gpus(None):
        raise InputError(
            "this machine has AMD GPUs (ROCm), which tune does not support. "
            "Use NVIDIA GPUs, or --device cpu."
        )
    if not (is_job and listed is not None):
        return [gpu.name for gpu in visible_gpus(",".join(chosen) or listed)]
    granted = _names(listed)
    if not set(chosen) <= set(granted):
        raise InputError(
            f"the command chooses GPUs {','.join(chosen)}, but this job was given "
            f"{listed or 'none'}. Take the choice out of the command, or ask for those GPUs."
        )
    return list(chosen or granted)


def in_order(assigned: Iterable[object], listed: Sequence[str]) -> list[str]:
    """Sorts an actor's GPUs, which Ray gives in no order: as in `listed`, else by number."""
    positions = {name: index for index, name in enumerate(listed)}
    return sorted(map(str, assigned), key=lambda name: (positions.get(name, -1), len(name), name))


def first_occupant(gpus: Sequence[Gpu], most_mib: float) -> Occupant | None:
    """Returns what is using the first of `gpus` that has more than `most_mib` MiB in use."""
    return next(filter(None, (gpu.occupant(most_mib) for gpu in gpus)), None)


class MemoryWatch:
    """Samples the ranks' memory from outside, for trainers that print none or print it early."""

    def __init__(self) -> None:
        self._listed = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        self._gpus = visible_gpus(self._listed)

    def used_mib(self, ranks: Iterable[int]) -> float:
        """Returns the MiB used by the fullest rank. `ranks` are process ids.

        On a GPU this is all that is in use there. On CPU it is the rank's resident size.
        """
        if self._listed:
            return max((gpu.used_mib() for gpu in self._gpus), default=0)
        return max(map(_resident_bytes, ranks), default=0) / _MIB


def _names(listed: str) -> list[str]:
    """Splits a value of CUDA_VISIBLE_DEVICES, stopping at the first bad entry as CUDA does."""
    names = (name.strip() for name in listed.split(","))
    return list(takewhile(lambda name: name.isdecimal() or name[:4] in ("GPU-", "MIG-"), names))


def _handle(name: str) -> object:
    """Returns the NVML handle of the GPU that CUDA knows by this index or UUID."""
    if name.startswith("MIG-"):
        return pynvml.nvmlDeviceGetHandleByUUID(name)
    count, handles, models = pynvml.nvmlDeviceGetCount(), {}, set()
    for index in range(count):
        with suppress(pynvml.NVMLError):  # the count includes GPUs that are denied to us, or lost
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            models.add(pynvml.nvmlDeviceGetName(handle))
            handles[pynvml.nvmlDeviceGetUUID(handle)] = handle
    if name.isdecimal():
        # NVML counts every GPU, in bus order. CUDA counts those that it can open, by speed.
        is_bus_order = len(models) == 1 or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        order = list(handles) if is_bus_order and len(handles) == count else _cuda_order()
        name = (order or list(handles))[int(name)]
    # CUDA takes any unique prefix of a UUID.
    return [handle for known, handle in handles.items() if known.startswith(name)][0]  # noqa: RUF015


@cache
def _cuda_order() -> list[str]:
    """Lists the GPUs' UUIDs in CUDA's order. A subprocess asks, as asking initialises CUDA."""
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, "-P", "-m", __name__]
    return subprocess.run(command, env=env, capture_output=True, text=True).stdout.split()


def _print_cuda_order() -> None:
    """Prints the GPUs' UUIDs in CUDA's order. It initialises CUDA, so run it in a subprocess."""
    cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return
    for index in range(count.value):
        device, found = ctypes.c_int(), ctypes.create_string_buffer(16)
        cuda.cuDeviceGet(ctypes.byref(device), index)
        cuda.cuDeviceGetUuid(found, device)
        sys.stdout.write(f"GPU-{uuid.UUID(bytes=found.raw)}\n")


def _is_exiting(pid: int) -> bool:
    """Returns whether a process is exiting, which leaves its command line empty.

    A pid that is not found counts as live, as it may be outside our container.
    """
    try:
        return not Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return False


def _resident_bytes(pid: int) -> int:
    """Returns the resident size of the largest process in a rank's tree.

    It is not the sum: a wrapper command is small, and data workers share their parent's pages.
    """
    with suppress(psutil.Error):
        rank = psutil.Process(pid)
        return int(max(each.memory_info().rss for each in (rank, *rank.children(recursive=True))))
    return 0


if __name__ == "__main__":
    _print_cuda_order()
