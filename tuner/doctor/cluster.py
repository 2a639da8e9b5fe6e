"""Checking a cluster with one gang that spans its nodes and runs an all-reduce.

A gang is a set of devices that are reserved together, with one rank on each.
"""

import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from tuner.adapters.registry import trainer_of
from tuner.command.launch import Launch, Python
from tuner.dispatch.ray.cluster import RESOURCE, connect
from tuner.doctor import memlock
from tuner.doctor.finding import Finding
from tuner.doctor.gpus import PYTHON_FIX
from tuner.doctor.installation import missing_for_training
from tuner.doctor.sandbox import check_sandbox
from tuner.errors import TuneError
from tuner.logs.readings import Fact, Reader, Reading
from tuner.sandbox.hold import KINDS
from tuner.spec.job import Hardware, Request
from tuner.spec.schema import Command

if TYPE_CHECKING:
    from tuner.dispatch.ray.gang import Gang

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


def _check_nodes(request: Request, notify: Callable[[str], None]) -> Iterator[Finding]:
    """Places one gang on every node that has devices, and reports what it finds there."""
    with connect(request) as cluster:
        from tuner.dispatch.ray.gang_allocator import GangAllocator  # Ray must load after `connect`

        counts, unit = [count for count in cluster.devices if count], RESOURCE[request.device]
        if not counts:
            fix = "Start Ray on nodes that have them, or give --device cpu."
            yield Finding("cluster", "error", f"{cluster.name} has no {unit}s", fix)
            return
        each = min(counts) if request.device == "cuda" else 1
        whole = request.model_copy(update={"gpus": each * len(counts), "gpus_per_node": each})
        allocator = GangAllocator(whole, cluster, trainer_of(whole.spec), notify)
        gang = allocator.new_gang()
        try:
            allocator.recruit(gang, is_needed=True)
            assert allocator.first is not None
            yield _describe(allocator.first.hardware, len(counts))
            kinds = _said_by_hosts(gang, whole, "tuner.sandbox", "sandbox: ")
            yield from check_sandbox({k: v if v in KINDS else None for k, v in kinds.items()})
            if request.device == "cuda":
                said = _said_by_hosts(gang, whole, memlock.__name__, memlock.MARK)
                limits = {host: memlock.Memlock(**json.loads(x)) for host, x in said.items()}
                yield memlock.check_memlock(limits)
        finally:
            gang.release()


def _describe(hardware: Hardware, nodes: int) -> Finding:
    """Reports the devices and software that all nodes share, with a warning if torch is missing."""
    devices = f"{hardware.gpus_per_node} x {hardware.name}"
    if "torch" not in hardware.software:
        detail = f"{nodes} nodes all have {devices}, but no torch to run a kernel or an all-reduce"
        return Finding("cluster", "warning", detail, PYTHON_FIX)
    software = ", ".join(map(" ".join, hardware.software.items()))
    detail = f"an all-reduce ran on {nodes} nodes, all with {devices} and {software}"
    return Finding("cluster", "ok", detail)


@dataclass
class _MarkedLog(Reader):
    """Reads what follows `mark` on a line."""

    mark: str

    def read(self, line: str) -> Iterator[Reading]:
        if line.startswith(self.mark):
            yield Fact(self.mark, line.removeprefix(self.mark))


def _said_by_hosts(gang: "Gang", request: Request, module: str, mark: str) -> dict[str, str]:
    """Runs a module as the ranks, which get their limits from Ray or slurmd and not this shell."""
    from tuner.dispatch.trial.supervise import Supervisor

    hosts: dict[str, str] = {}

    def collect(rank: int, reading: Reading) -> None:
        if isinstance(reading, Fact):
            hosts[gang.node_of(rank).host] = str(reading.value).strip()

    supervisor = Supervisor(gang, partial(_MarkedLog, mark), request.spec.trial, None, collect)
    if failure := supervisor.run(Launch((Python(), "-P", "-m", module))):
        raise TuneError(failure.cause)
    return dict(sorted(hosts.items()))
