"""`tune doctor` beside a stub driver and NVML. Most of these need torch's own CUDA code too."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.program import tune

needs_cuda_build = pytest.mark.cuda_build


@pytest.fixture
def doctor(tmp_path):
    def run(env, *arguments, status):
        done = tune("doctor", "--json", *arguments, cwd=tmp_path, env=env, status=status)
        findings = json.loads(done.stdout)["findings"]
        assert all(each["fix"] for each in findings if each["level"] in ("warning", "error"))
        return {each["check"]: each for each in findings}  # of each, the last

    return run


@pytest.fixture
def python_with(tmp_path):
    """A Python with no packages but a torch of this source."""

    def make(torch):
        if torch:
            (tmp_path / "torch.py").write_text(torch)
        script = f'#!/bin/sh\nPYTHONPATH={tmp_path} exec {sys.executable} -S "$@"\n'
        (tmp_path / "python").write_text(script)
        (tmp_path / "python").chmod(0o755)
        return tmp_path / "python"

    return make


def test_gpus_are_listed_and_a_busy_one_is_named(describe_machine, python_with, tmp_path):
    machine = describe_machine(count=4)
    machine.occupy(gpu=3, mib=9000)
    env = machine.env | {"CUDA_VISIBLE_DEVICES": "GPU-00000000-0000-0000-0000-000000000001,3"}
    said = tune("doctor", "--python", python_with(None), cwd=tmp_path, env=env, status=1).stdout
    assert "2 x NVIDIA H100 80GB HBM3, driver 580.95.05 (CUDA 13.0)" in said
    assert "error   devices: GPU 3 has 9,000 MiB in use by process" in said
    assert "warning kernel: no kernel was run" in said


VERSION = "import types\n__version__ = '2.6.0'\nversion = types.SimpleNamespace(%s)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("torch", "detail"),
    [
        (VERSION % "cuda=None, hip='6.2'", "built for ROCm, and tune does not support AMD GPUs"),
        (VERSION % "cuda=None, hip=None", "torch 2.6.0 is built without CUDA"),
        ("raise ImportError('libcudnn.so.9')", "torch does not load: ImportError: libcudnn.so.9"),
    ],
    ids=["rocm", "cpu", "broken"],
)
def test_a_torch_that_cannot_use_the_gpus_is_named(
    torch, detail, describe_machine, python_with, doctor
):
    found = doctor(describe_machine().env, "--python", python_with(torch), status=1)
    assert detail in found["kernel"]["detail"]


@needs_cuda_build
def test_a_sound_machine_passes(describe_machine, doctor):
    found = doctor(describe_machine(count=2).env_with_values, status=0)
    assert "ran a matmul correctly on each GPU" in found["kernel"]["detail"]


@needs_cuda_build
@pytest.mark.parametrize(
    ("machine", "detail"),
    [
        (
            {"driver": "470.57.02", "driver_cuda": 11_040, "has_runtime": False},
            "driver 470.57.02 (CUDA 11.4) is too old for torch",
        ),
        (
            {"name": "Tesla K80", "capability": 37, "fault": "no-kernel-image"},
            "has no kernels for Tesla K80 (sm_37), only for sm_",
        ),
        ({"fault": "no-kernel-image"}, "fails on GPU 0: CUDA error: no kernel image"),
        ({}, "fails on GPU 0: a matmul gave a wrong result"),  # as the stub computes nothing
    ],
    ids=["old-driver", "old-gpu", "failed-launch", "wrong-result"],
)
def test_a_kernel_that_cannot_run_is_explained(machine, detail, describe_machine, doctor):
    found = doctor(describe_machine(**machine).env, status=1)
    assert found["devices"]["level"] == "ok", "NVML alone would pass it"
    assert detail in found["kernel"]["detail"]


@needs_cuda_build
def test_deep_runs_every_check_on_cuda(describe_machine, doctor):
    machine = describe_machine(count=1, memory_mib=8_000)  # too small for gpt13b's slow rehearsal
    found = doctor(machine.env_with_values, "--deep", status=1)
    assert "nothing was learned" in found["fp32"]["detail"], "the stub computes nothing"
    for check in ("kernel", "rates", "out of memory", "memory cap", "NVML", "fork"):
        assert found[check]["level"] == "ok", found[check]
    assert (found["NCCL"]["level"], found["rehearsal"]["level"]) == ("skipped", "skipped")
    for check in ("bf16", "fp16", "NCCL dp2 zero2", "NCCL mp2", "NCCL pp2"):
        assert found[check]["detail"].startswith("it ran"), found[check]
    for family in ("GPT", "Llama", "MoE"):  # by torch's real allocator; 2.6's RMSNorm keeps more
        figures = found[f"predicted {family}"]["figures"]
        assert figures["predicted_mib"] == pytest.approx(figures["measured_mib"], rel=0.15)


# In a process of its own, as NVML is loaded once.
ONE_CHECK = """
from tuner.doctor.deep import checks
from tuner.spec.job import Request, Spec

request = Request(spec=Spec(name="test", gbs=(1,)), gpus=1)
with checks.open_testbed(request, checks.local_gpus()) as testbed:
    found = %s
print(found.level, found.detail)
"""


def said_by(call, machine):
    command, env = [sys.executable, "-c", ONE_CHECK % call], os.environ | machine.env_with_values
    return subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout


@needs_cuda_build
@pytest.mark.parametrize(
    ("machine", "detail"),
    [
        ({"count": 2}, "ok two ranks all-reduce"),
        ({"count": 1, "fault": "exclusive"}, "no layout"),
    ],
    ids=["two", "exclusive"],
)
def test_a_link_is_timed_between_two_gpus(machine, detail, describe_machine):
    assert detail in said_by("checks.check_link('NCCL', testbed)", describe_machine(**machine))


@needs_cuda_build
@pytest.mark.parametrize(
    ("fault", "check", "level", "detail"),
    [
        ("endless-memory", "check_out_of_memory", "error", "16,000 MiB trained"),
        ("nvml-order", "check_nvml", "error", "NVML reads"),
        ("early-cuda", "check_fork", "warning", "as soon as Python starts"),
        ("cuda-in-nvml", "check_fork", "warning", "or NVML initialises CUDA"),
    ],
)
def test_a_deep_check_finds_its_fault(fault, check, level, detail, describe_machine):
    machine = describe_machine(count=2, memory_mib=16_000, fault=fault)
    said = said_by(f"checks.{check}(testbed)", machine)
    assert said.startswith(level)
    assert detail in said
