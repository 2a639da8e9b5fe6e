"""Checking a cluster with one gang that spans its nodes and runs an all-reduce.

A gang is a set of devices that are reserved together, with one rank on each.
"""

import sys
from collections.abc import Iterator

from tuner.adapters.registry import trainer_of
from tuner.dispatch.ray.cluster import RESOURCE, connect
from tuner.doctor.finding import Finding
from tuner.doctor.gpus import PYTHON_FIX
from tuner.doctor.installation import missing_for_training
from tuner.doctor.memlock import Memlock, check_memlock
from tuner.doctor.sandbox import check_sandbox
from tuner.errors import Notify, TuneError
from tuner.sandbox.hold import kind_here
from tuner.spec.job import Hardware, Request
from tuner.spec.schema import Command

_FIX = "Fix it, or keep that node out of the cluster."


def check_cluster(request: Request, python: str | None) -> list[Finding]:
    """Checks the cluster's nodes. An error becomes a finding, and ends the check.

    `python` is the interpreter of the user's own trainer, if given.
    """
    findings: list[Finding] = []

    def notify(text: str) -> None:
        findings.append(Finding("cluster", "warning", text, _FIX))

    if python or missing_for_training():  # then survey as for a trainer of the user's own
        own = Command(kind="template", command=(python or sys.executable,), directory="/")
        spec = request.spec.model_copy(update={"trainer": own}).sandboxed(False)
        request = request.model_copy(update={"spec": spec})
    try:
        for finding in _check_nodes(request, notify):
            findings.append(finding)  # one at a time, to keep those from before an error
    except TuneError as error:
        detail, _, own_fix = str(error).partition("\n")
        findings.append(Finding("cluster", "error", detail, own_fix.strip() or _FIX))
    return findings


def _check_nodes(request: Request, notify: Notify) -> Iterator[Finding]:
    """Places one gang on every node that has devices, and reports what it finds there."""
    with connect(request) as cluster:
        from tuner.dispatch.ray.gang_allocator import GangAllocator  # Ray must load after `connect`

        counts, unit = [count for count in cluster.devices if count], RESOURCE[request.device]
        if not counts:
            fix = "Start Ray on nodes that have them (KubeRay: minReplicas), or give --device cpu."
            yield Finding("cluster", "error", f"{cluster.name} has no {unit}s", fix)
            return
        each = min(counts) if request.device == "cuda" else 1
        whole = request.model_copy(update={"gpus": each * len(counts), "gpus_per_node": each})
        allocator = GangAllocator(whole, cluster, trainer_of(whole.spec), notify)
        with allocator.new_gang() as gang:
            allocator.recruit(gang, is_needed=True)
            assert allocator.first is not None
            yield _describe(allocator.first.hardware, len(counts))
            # Ranks get their limits from Ray or slurmd, as the agents do, and not from this shell.
            kinds = gang.ask(lambda _: kind_here())
            yield from check_sandbox({node.host: kind for node, kind in kinds.items()})
            if request.device == "cuda":
                limits = gang.ask(lambda _: Memlock.here())
                yield check_memlock({node.host: limit for node, limit in limits.items()})


def _describe(hardware: Hardware, nodes: int) -> Finding:
    """Reports the devices and software that all nodes share, with a warning if torch is missing."""
    devices = f"{hardware.gpus_per_node} x {hardware.name}"
    if "torch" not in hardware.software:
        detail = f"{nodes} nodes all have {devices}, but no torch to run a kernel or an all-reduce"
        return Finding("cluster", "warning", detail, PYTHON_FIX)
    software = ", ".join(map(" ".join, hardware.software.items()))
    detail = f"an all-reduce ran on {nodes} nodes, all with {devices} and {software}"
    return Finding("cluster", "ok", detail)
