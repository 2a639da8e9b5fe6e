"""Finding a node's GPUs, with NVML's answers given."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest

from tests.support.program import wait_until
from tuner.dispatch.node import gpus
from tuner.errors import InputError

UUIDS = ["GPU-aa11", "GPU-bb22", "GPU-cc33"]


def refusing(code):
    def refuse(*_):
        raise pynvml.NVMLError(code)

    return refuse


@pytest.fixture
def node(monkeypatch):
    state = SimpleNamespace(models=["H100"] * 3, pids=[], held=2**30)
    answers = {
        "Init": lambda: None,
        "DeviceGetCount": lambda: len(state.models),
        "DeviceGetHandleByIndex": lambda index: index,
        "DeviceGetHandleByUUID": lambda name: name,
        "DeviceGetName": lambda handle: state.models[handle],
        "DeviceGetUUID": lambda handle: UUIDS[handle],
        "DeviceGetMemoryInfo": lambda *_: SimpleNamespace(used=2**33),
        "DeviceGetComputeRunningProcesses": lambda _: [
            SimpleNamespace(pid=pid, usedGpuMemory=state.held) for pid in state.pids
        ],
        "DeviceGetNumaNodeId": refusing(pynvml.NVML_ERROR_NOT_SUPPORTED),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer, raising=False)
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "SLURM_JOB_ID"):
        monkeypatch.delenv(name, raising=False)
    return state


@pytest.mark.parametrize(
    ("listed", "handles"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("2, 0", [2, 0]),
        ("1,9,0", [1]),
        ("GPU-cc,GPU-aa11", [2, 0]),
        ("MIG-1,MIG-2", ["MIG-1", "MIG-2"]),
        ("NoDevFiles", []),
    ],
)
def test_the_list_is_read_as_cuda_reads_it(node, listed, handles):
    assert [gpu.handle for gpu in gpus.visible_gpus(listed)] == handles


def test_unlike_gpus_are_counted_in_cudas_order(node, monkeypatch):
    node.models[0] = "T1000"
    monkeypatch.setattr(gpus, "_cuda_order", lambda: [*UUIDS[1:], UUIDS[0]])
    assert [gpu.model for gpu in gpus.visible_gpus("0,1")] == ["H100", "H100"]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert gpus.visible_gpus("0")[0].model == "T1000"


def test_the_commands_choice_goes_before_the_shells_but_not_beyond_a_jobs(node, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert (gpus.offered_gpus(()), gpus.offered_gpus(["2"])) == (["0", "1"], ["2"])
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert gpus.offered_gpus(["1", "0"]) == ["1", "0"]
    with pytest.raises(InputError, match="chooses GPUs 2, but this job was given 0,1"):
        gpus.offered_gpus(["2"])


def test_amd_gpus_are_refused_by_name(node, monkeypatch, tmp_path):
    monkeypatch.setattr(gpus, "_AMD_DRIVER", tmp_path)
    assert gpus.offered_gpus(()), "a CPU's own graphics beside NVIDIA's cards"
    node.models.clear()
    with pytest.raises(InputError, match="AMD GPUs"):
        gpus.offered_gpus(())


def test_memory_is_waited_for_only_while_no_live_process_holds_it(node):
    (gpu,), ending = gpus.visible_gpus("0"), subprocess.Popen([sys.executable, "-c", ""])
    node.pids = [ending.pid]
    wait_until(lambda: gpu.occupant(512).may_leave)
    ending.wait()
    node.pids = [os.getpid()]
    assert not gpu.occupant(512).may_leave
    assert gpu.occupant(2**13) is None


@pytest.mark.parametrize("kind", ["GB200", "GH200 with an old driver", "GB10"])
def test_where_nvmls_total_is_not_the_jobs_the_processes_are_summed(node, monkeypatch, kind):
    node.models[0] = kind
    if kind == "GB200":
        monkeypatch.setattr(pynvml, "nvmlDeviceGetNumaNodeId", lambda _: 2)
    elif kind == "GB10":
        unsupported = refusing(pynvml.NVML_ERROR_NOT_SUPPORTED)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", unsupported)
    (gpu,) = gpus.visible_gpus("0")
    assert gpu.occupant(512) is None
    node.pids = [7, 8]
    assert gpu.occupant(512).text == "GPU 0 has 2,048 MiB in use by process 7, 8"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert gpus.MemoryWatch().used_mib([]) == 2048
    node.held = None
    assert gpu.used_mib() == 0


def test_other_gpus_count_memory_whose_process_is_hidden_even_with_old_bindings(node, monkeypatch):
    assert gpus.visible_gpus("0")[0].used_mib() == 8192
    monkeypatch.delattr(pynvml, "nvmlDeviceGetNumaNodeId")
    assert gpus.visible_gpus("0")[0].used_mib() == 8192


@pytest.mark.parametrize("call", ["HandleByIndex", "Name", "UUID"])
@pytest.mark.parametrize(
    ("cuda_order", "listed", "handles"),
    [
        (UUIDS[::2], None, [0, 2]),
        (UUIDS[::2], "1", [2]),
        (UUIDS[::2], "GPU-cc", [2]),
        (UUIDS, "0,2", [0, 2]),
        ([], None, [0, 2]),
    ],
)
def test_a_gpu_that_cannot_be_opened_hides_no_other(
    node, monkeypatch, call, cuda_order, listed, handles
):
    answer = getattr(pynvml, f"nvmlDeviceGet{call}")
    denied = refusing(pynvml.NVML_ERROR_NO_PERMISSION)
    monkeypatch.setattr(pynvml, f"nvmlDeviceGet{call}", lambda n: denied() if n == 1 else answer(n))
    monkeypatch.setattr(gpus, "_cuda_order", lambda: cuda_order)
    assert [gpu.handle for gpu in gpus.visible_gpus(listed)] == handles


def test_ranks_take_rays_gpus_in_the_listed_order():
    assert gpus.in_order({"10", "2", "1"}, [""]) == ["1", "2", "10"]
    assert gpus.in_order({"GPU-a", "GPU-c"}, ["GPU-c", "GPU-b", "GPU-a"]) == ["GPU-c", "GPU-a"]
