"""Which checks `tune doctor` runs, and in what order."""

import os
import sys
from collections.abc import Iterator

from tuner.dispatch.cluster import allocation_of, cluster_address
from tuner.doctor.cluster import check_cluster
from tuner.doctor.finding import Finding
from tuner.doctor.gpus import check_gpus
from tuner.doctor.installation import check_command, check_packages, version_of
from tuner.doctor.memlock import Memlock, check_memlock
from tuner.spec.job import Request
from tuner.store.folder import StudyFolder


def examine(request: Request, folder: StudyFolder, python: str | None) -> Iterator[Finding]:
    """`python` is that of the user's own trainer."""
    yield from check_packages(needs_ray=True)
    yield check_command()
    if not (cluster_address(request) or allocation_of(request)):
        yield from check_this_machine(request, python or sys.executable)
    elif version_of("ray"):
        yield from check_cluster(request, python)
    if version_of("optuna"):
        from tuner.doctor.folder import check_folder

        yield from check_folder(folder)


def check_this_machine(request: Request, python: str) -> Iterator[Finding]:
    if request.device == "cpu":
        yield Finding("devices", "ok", f"{len(os.sched_getaffinity(0))} CPU cores")
        return
    yield from check_gpus(python, request.spec.trial)
    if (limit := Memlock.here()).has_infiniband:
        yield check_memlock({"this machine": limit})
