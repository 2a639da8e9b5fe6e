"""All that differs between CUDA and CPU."""

from trials.config import DeviceKind
from trials.devices.base import Device
from trials.devices.cpu import Cpu
from trials.devices.cuda import Cuda


def open_device(kind: DeviceKind, local_rank: int) -> Device:
    return Cuda(local_rank) if kind == "cuda" else Cpu()
