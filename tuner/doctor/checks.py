"""Which checks `tune doctor` runs and in what order, with those of the study folder."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tuner.dispatch.ray.cluster import allocation_of, cluster_address
from tuner.doctor.cluster import check_cluster
from tuner.doctor.finding import Finding
from tuner.doctor.gpus import check_gpus
from tuner.doctor.installation import check_command, check_packages, version_of
from tuner.doctor.memlock import Memlock, check_memlock
from tuner.doctor.sandbox import check_sandbox
from tuner.errors import TuneError
from tuner.sandbox.hold import kind_here
from tuner.spec.job import Request
from tuner.spec.units import counted
from tuner.store.folder import StudyFolder

_LEAST_FREE_MIB = 200


def examine(request: Request, folder: StudyFolder, python: str | None) -> Iterator[Finding]:
    """Runs the checks of `tune doctor`. `python` is the user's trainer's interpreter, if given."""
    yield from check_packages(needs_ray=True)
    yield check_command()
    if not (cluster_address(request) or allocation_of(request)):
        yield from check_this_machine(request, python or sys.executable)
        yield from check_sandbox({"this machine": kind_here()})
    elif version_of("ray"):
        yield from check_cluster(request, python)
    if version_of("optuna"):
        yield from check_folder(folder)


def check_this_machine(request: Request, python: str) -> Iterator[Finding]:
    """Checks the local devices and, where there is InfiniBand, the locked-memory limit."""
    if request.device == "cpu":
        yield Finding("devices", "ok", f"{len(os.sched_getaffinity(0))} CPU cores")
        return
    yield from check_gpus(python, request.spec.trial)
    if (limit := Memlock.here()).has_infiniband:
        yield check_memlock({"this machine": limit})


def check_folder(folder: StudyFolder) -> Iterator[Finding]:
    """Checks that the study folder can be written and locked, has room, and opens if it exists."""
    from tuner.store.study import read_trials  # it imports Optuna, which may be missing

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
            held = counted(len(trials), "trial")
            yield Finding("study", "ok", f"{folder.path} opens: {name}, {held}")
        except TuneError as error:
            yield Finding(
                "study", "error", str(error), "Restore that file, or use another --study."
            )
