"""Devices, seen from outside. NVML reads a GPU without initialising CUDA, so ranks can still be
forked afterwards."""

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
    """What holds a GPU's memory."""

    text: str
    may_leave: bool  # no live process is behind it, as while a killed one gives its memory back

    def __str__(self) -> str:
        return self.text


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

    def occupant(self, most_mib: float) -> Occupant | None:
        if (used_mib := self.used_mib()) <= most_mib:
            return None
        pids = []
        with suppress(pynvml.NVMLError):
            pids = [p.pid for p in pynvml.nvmlDeviceGetComputeRunningProcesses(self.handle)]
        by = f" by process {', '.join(map(str, pids))}" if pids else ""
        text = f"GPU {self.name} has {used_mib:,.0f} MiB in use{by}"
        return Occupant(text, may_leave=all(map(_is_exiting, pids)))


def visible_gpus(listed: str | None) -> list[Gpu]:
    """`listed` is CUDA_VISIBLE_DEVICES. Without NVML there are none to read."""
    found: list[Gpu] = []
    with suppress(pynvml.NVMLError, LookupError):  # as in CUDA, the list ends at a bad entry
        if listed != "":
            pynvml.nvmlInit()
            for name in _names(listed) if listed else map(str, range(pynvml.nvmlDeviceGetCount())):
                found.append(Gpu(name, _handle(name)))
    return found


def offered_gpus(chosen: Sequence[str]) -> list[str]:
    """The GPUs of this machine that ranks may use, in order. `chosen` is the command's list."""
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
    """Ray gives an actor's GPUs as a set. Ranks take them as they are `listed`, else by number."""
    places = {name: place for place, name in enumerate(listed)}
    return sorted(map(str, assigned), key=lambda name: (places.get(name, -1), len(name), name))


def occupant(gpus: Sequence[Gpu], most_mib: float) -> str | None:
    found = first_occupant(gpus, most_mib)
    return found.text if found else None


def first_occupant(gpus: Sequence[Gpu], most_mib: float) -> Occupant | None:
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


def _names(listed: str) -> list[str]:
    names = (name.strip() for name in listed.split(","))
    return list(takewhile(lambda name: name.isdecimal() or name[:4] in ("GPU-", "MIG-"), names))


def _handle(name: str) -> object:
    if name.startswith("MIG-"):
        return pynvml.nvmlDeviceGetHandleByUUID(name)
    handles = [pynvml.nvmlDeviceGetHandleByIndex(n) for n in range(pynvml.nvmlDeviceGetCount())]
    if name.isdecimal():
        # NVML counts in bus order and CUDA by speed, which differs only among unlike GPUs.
        is_alike = len(set(map(pynvml.nvmlDeviceGetName, handles))) == 1
        if is_alike or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or not _cuda_order():
            return handles[int(name)]
        name = _cuda_order()[int(name)]
    # CUDA takes any unique start of a UUID.
    return [each for each in handles if pynvml.nvmlDeviceGetUUID(each).startswith(name)][0]  # noqa: RUF015


@cache
def _cuda_order() -> list[str]:
    """Each GPU's UUID, by CUDA's index. Another process asks, as that initialises CUDA."""
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, "-P", "-m", __name__]
    return subprocess.run(command, env=env, capture_output=True, text=True).stdout.split()


def _print_cuda_order() -> None:
    cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return
    for index in range(count.value):
        device, found = ctypes.c_int(), ctypes.create_string_buffer(16)
        cuda.cuDeviceGet(ctypes.byref(device), index)
        cuda.cuDeviceGetUuid(found, device)
        sys.stdout.write(f"GPU-{uuid.UUID(bytes=found.raw)}\n")


def _is_exiting(pid: int) -> bool:
    """A pid that is not found may be a live one outside our container."""
    try:
        return not Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return False


def _resident_bytes(pid: int) -> int:
    """The largest process: a prefix is small, and data workers share their parent's pages."""
    with suppress(psutil.Error):
        rank = psutil.Process(pid)
        return int(max(each.memory_info().rss for each in (rank, *rank.children(recursive=True))))
    return 0


if __name__ == "__main__":
    _print_cuda_order()
