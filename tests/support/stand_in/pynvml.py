"""NVML for nodes with no GPU. A file named after a node says that its GPUs are in use."""

import os
from pathlib import Path
from types import SimpleNamespace

NVMLError = OSError
nvmlMemory_v2 = 2


def nvmlInit():
    pass


def nvmlDeviceGetCount():
    return 8


def nvmlDeviceGetName(handle):
    return "Stand-in V100"


def nvmlDeviceGetUUID(handle):
    return f"GPU-{handle}"


def nvmlDeviceGetHandleByIndex(index):
    return index


def nvmlDeviceGetMemoryInfo(handle, version=1):
    is_busy = (
        "TEST_BUSY" in os.environ
        and Path(os.environ["TEST_BUSY"], os.environ["TEST_NODE"]).exists()
    )
    return SimpleNamespace(used=is_busy * 9000 * 2**20)


def nvmlDeviceGetComputeRunningProcesses(handle):
    return [SimpleNamespace(pid=4242, usedGpuMemory=None)]
