"""This machine's GPUs: what NVML shows, and whether torch can run a kernel on each."""

import os
import re
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pynvml
from pydantic import TypeAdapter, ValidationError

from tuner.dispatch.node.gpus import Gpu, first_occupant, offered_gpus, visible_gpus
from tuner.doctor.finding import Finding
from tuner.errors import InputError
from tuner.spec.schema import TrialLimits

_KERNEL = Path(__file__).with_name("kernel.py.txt")
PYTHON_FIX = "Give --python, with the Python that your trainer runs in."
_NO_GPU_FIX = "Run on a GPU node, give --address, use `tune submit`, or try --device cpu."


@dataclass(frozen=True)
class _KernelRun:
    """The result of the test matmul on one GPU."""

    name: str
    capability: int  # 90 for compute capability 9.0
    error: str | None = None


@dataclass(frozen=True)
class _TorchReport:
    """What kernel.py.txt prints."""

    gpus: tuple[_KernelRun, ...]
    torch: str | None = None
    cuda: str | None = None
    hip: str | None = None
    architectures: tuple[str, ...] = ()
    error: str | None = None  # of CUDA's initialisation


@dataclass(frozen=True)
class _Driver:
    version: str
    cuda: tuple[int, int]  # the newest CUDA version that it supports

    def __str__(self) -> str:
        return f"driver {self.version} (CUDA {self.cuda[0]}.{self.cuda[1]})"


def local_gpus() -> list[Gpu]:
    """Returns the GPUs that ranks would get here. Raises `InputError` if they are AMD's."""
    return visible_gpus(",".join(offered_gpus(())))


def check_gpus(python: str, limits: TrialLimits) -> Iterator[Finding]:
    """Checks that this machine has GPUs, that they are free, and that torch runs on each.

    `python` is the interpreter whose torch is tested.
    """
    try:
        gpus = local_gpus()
    except InputError as error:
        detail, _, fix = str(error).partition(". ")
        yield Finding("devices", "error", detail, fix)
        return
    if not gpus:
        yield Finding("devices", "warning", "this machine shows no GPU", _NO_GPU_FIX)
        return
    driver, models = _driver(), Counter(gpu.model for gpu in gpus)
    listed = ", ".join(f"{count} x {model}" for model, count in models.items())
    yield Finding("devices", "ok", f"{listed}, {driver}" if driver else listed)
    if occupant := first_occupant(gpus, limits.gpu_in_use):
        fix = "End that process, or hide the GPU with CUDA_VISIBLE_DEVICES."
        yield Finding("devices", "error", occupant.text, fix)
    yield _check_kernel(gpus, driver, python, limits.startup_timeout)


def _driver() -> _Driver | None:
    with suppress(pynvml.NVMLError):
        major, rest = divmod(int(pynvml.nvmlSystemGetCudaDriverVersion()), 1000)
        return _Driver(str(pynvml.nvmlSystemGetDriverVersion()), (major, rest // 10))
    return None


def _check_kernel(
    gpus: Sequence[Gpu], driver: _Driver | None, python: str, timeout_s: float
) -> Finding:
    """Runs a test matmul on each GPU, in one subprocess of `python` that may take `timeout_s`."""
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(gpu.name for gpu in gpus)}
    command = [python, "-c", _KERNEL.read_text()]
    try:
        done = subprocess.run(
            command, env=env, capture_output=True, errors="replace", timeout=timeout_s
        )
        report = TypeAdapter(_TorchReport).validate_json(_last_line(done.stdout))
    except subprocess.TimeoutExpired:
        detail = f"torch ran no kernel in {timeout_s:g} s"
        return Finding("kernel", "error", detail, "See whether nvidia-smi answers on this node.")
    except ValidationError:
        why = _last_line(done.stderr) or f"exit status {done.returncode}"
        fix = f"Install torch again in {python}."
        return Finding("kernel", "error", f"torch does not load: {why}", fix)
    return _judge(report, gpus, driver, python)


def _judge(
    report: _TorchReport, gpus: Sequence[Gpu], driver: _Driver | None, python: str
) -> Finding:
    """Turns the test's report into a finding that names the most specific cause of a failure."""

    def error(detail: str, fix: str) -> Finding:
        return Finding("kernel", "error", detail, fix)

    if report.torch is None:
        return Finding("kernel", "warning", f"no kernel was run: {python} has no torch", PYTHON_FIX)
    if report.hip:
        detail = f"torch {report.torch} is built for ROCm, and tune does not support AMD GPUs"
        return error(detail, "Use NVIDIA GPUs with a CUDA build of torch, or --device cpu.")
    if report.cuda is None:
        return error(f"torch {report.torch} is built without CUDA", "Install a CUDA build of it.")
    build = f"torch {report.torch}, built for CUDA {report.cuda}"
    failed = next((n for n, run in enumerate(report.gpus) if run.error), None)
    cause = report.error if failed is None else report.gpus[failed].error
    # Versions only explain a failure: a container's compatibility libraries can bridge them.
    if cause and driver and driver.cuda[0] < int(report.cuda.partition(".")[0]):
        fix = f"Update the NVIDIA driver, or install a torch built for CUDA {driver.cuda[0]}."
        return error(f"{driver} is too old for {build}", fix)
    if failed is not None and not _supports(report.architectures, report.gpus[failed].capability):
        run = report.gpus[failed]
        has = " ".join(report.architectures)
        detail = f"{build}, has no kernels for {run.name} (sm_{run.capability}), only for {has}"
        return error(detail, f"Install a build of torch that includes sm_{run.capability}.")
    if cause:
        where = "cannot start CUDA" if failed is None else f"fails on GPU {gpus[failed].name}"
        return error(f"{build}, {where}: {cause}", "Check the driver and the GPU with nvidia-smi.")
    if len(report.gpus) != len(gpus):
        detail = f"{build}, sees {len(report.gpus)} of the {len(gpus)} GPUs"
        return error(detail, "List the GPUs that work in CUDA_VISIBLE_DEVICES.")
    return Finding("kernel", "ok", f"{build}, ran a matmul correctly on each GPU")


def _supports(architectures: Sequence[str], capability: int) -> bool:
    """Returns whether a torch built for `architectures` runs on this compute capability.

    Machine code (sm) runs on later GPUs of its major version, and PTX (compute) on all later ones.
    """
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(architectures))
    return any(
        int(number) <= capability and (kind == "compute" or int(number) // 10 == capability // 10)
        for kind, number in built
    )


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
