"""Checks of the installation, the devices, a study's folder and a cluster."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

import tuner
from tuner.dispatch.cluster import RESOURCE, allocation_of, cluster_address, connect
from tuner.dispatch.compile_locks import old_lock
from tuner.dispatch.gpus import occupant, visible_gpus
from tuner.errors import TuneError
from tuner.spec.job import Request
from tuner.store.folder import StudyFolder
from tuner.store.study import read_trials
from tuner.trainers.builtin import BuiltinTrainer

_LEAST_FREE_MIB = 200
_TORCH_SEES = "import torch; print(torch.version.cuda, torch.cuda.device_count())"
_INSTALL = 'Install the `train` extra: pip install ".[train]" in a clone.'


@dataclass(frozen=True)
class Finding:
    check: str
    level: Literal["ok", "warning", "error"]
    detail: str
    fix: str | None = None  # for all but `ok`


def examine(request: Request, folder: StudyFolder) -> Iterator[Finding]:
    yield from _installation()
    yield _command()
    if cluster_address(request) or allocation_of(request):
        yield from _cluster(request, folder)
    elif request.device == "cuda":
        yield from _gpus(request)
    else:
        yield Finding("devices", "ok", f"{len(os.sched_getaffinity(0))} CPU cores")
    yield from _folder(folder)


def _version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _installation() -> Iterator[Finding]:
    found = {name: _version(name) for name in ("ray", "optuna", "torch", "deepspeed")}
    listed = ", ".join(f"{name} {version}" for name, version in found.items() if version)
    yield Finding("installation", "ok", f"tune {tuner.__version__}, {listed}, in {sys.executable}")
    if not found["ray"]:
        yield Finding("installation", "error", "Ray is missing", "Install tune again.")
    if missing := [name for name in ("torch", "deepspeed") if not found[name]]:
        detail = f"without {' and '.join(missing)}, only a trainer of your own can be tuned"
        yield Finding("installation", "warning", detail, _INSTALL)
    if lock := old_lock(str(Path.cwd())):
        detail = f"{lock} is an old compile lock, which a trainer may wait for without end"
        yield Finding("installation", "warning", detail, "Remove it if no build is running.")


def _command() -> Finding:
    path = shutil.which("tune")
    if path is None:
        fix = f"Add {Path(sys.executable).parent} to the PATH, or use `python -m tuner`."
        return Finding("command", "warning", "there is no `tune` on the PATH", fix)
    with Path(path).open("rb") as file:
        text = file.read(2**14)
    if b"tuner" in text:
        return Finding("command", "ok", f"`tune` is this program: {path}")
    owner = "Ray's" if b"ray.tune" in text else "another program"
    fix = "Use `ptune`, or install this package again after Ray."
    return Finding("command", "warning", f"`tune` is {owner}: {path}", fix)


def _gpus(request: Request) -> Iterator[Finding]:
    gpus = visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))
    if not gpus:
        fix = "Run on a GPU node, give --address, use `tune submit`, or try --device cpu."
        yield Finding("devices", "warning", "this machine shows no GPU", fix)
        return
    models = Counter(gpu.model for gpu in gpus)
    yield Finding("devices", "ok", ", ".join(f"{n} x {model}" for model, n in models.items()))
    if busy := occupant(gpus, request.spec.trial.gpu_in_use):
        fix = "End that process, or hide the GPU with CUDA_VISIBLE_DEVICES."
        yield Finding("devices", "error", busy, fix)
    if _version("torch"):
        asked = [sys.executable, "-P", "-c", _TORCH_SEES]
        said = subprocess.run(asked, capture_output=True, text=True, check=False).stdout.split()
        if said[-1:] != [str(len(gpus))]:
            build, count = said[-2:] or ("unknown", "no")
            detail = f"torch, built for CUDA {build}, sees {count} of the {len(gpus)} GPUs"
            yield Finding("devices", "error", detail, "Install a torch that suits this driver.")


def _cluster(request: Request, folder: StudyFolder) -> list[Finding]:
    """One gang on every node, which the probe makes reduce inside and across them."""
    fix, findings = "Mend it, or keep that node out of the cluster.", []

    def notify(text: str) -> None:
        findings.append(Finding("cluster", "warning", text, fix))

    try:
        with connect(request) as cluster:
            from tuner.dispatch.ray_dispatcher import RayDispatcher

            counts, unit = [count for count in cluster.devices if count], RESOURCE[request.device]
            if not counts:
                fix = "Start Ray on nodes that have them, or give --device cpu."
                return [Finding("cluster", "error", f"{cluster.name} has no {unit}s", fix)]
            each = min(counts) if request.device == "cuda" else 1
            whole = request.model_copy(update={"gpus": each * len(counts), "gpus_per_node": each})
            with closing(RayDispatcher(whole, cluster, BuiltinTrainer(), folder, notify)) as nodes:
                hardware = nodes.survey().hardware
    except TuneError as error:
        detail, _, own_fix = str(error).partition("\n")
        return [*findings, Finding("cluster", "error", detail, own_fix.strip() or fix)]
    software = ", ".join(map(" ".join, hardware.software.items()))
    alike = f"all with {each} x {hardware.name} and {software}"
    detail = f"an all-reduce ran on {len(counts)} nodes, {alike}"
    return [*findings, Finding("cluster", "ok", detail)]


def _folder(folder: StudyFolder) -> Iterator[Finding]:
    nearest = next(path for path in (folder.path, *folder.path.absolute().parents) if path.exists())
    fix = "Give a --study on a file system that you can write and that has locks."
    try:
        scratch = tempfile.TemporaryDirectory(prefix=".tune-", dir=nearest)
        with scratch, StudyFolder(Path(scratch.name)).locked():
            free_mib = shutil.disk_usage(nearest).free / 2**20
    except (OSError, TuneError) as error:
        yield Finding("study", "error", f"{nearest} cannot hold a study: {error}", fix)
        return
    detail = f"{nearest} can be written and locked, and has {free_mib:,.0f} MiB free"
    if free_mib < _LEAST_FREE_MIB:
        yield Finding("study", "warning", detail, "Free some room, or give another --study.")
    else:
        yield Finding("study", "ok", detail)
    if folder.holds_a_study():
        try:
            name, trials = folder.read_job().spec.name, read_trials(folder)
            yield Finding("study", "ok", f"{folder.path} opens: {name}, {len(trials)} trials")
        except TuneError as error:
            yield Finding(
                "study", "error", str(error), "Restore that file, or use another --study."
            )
