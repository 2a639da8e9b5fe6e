"""Reserving a gang: how many ranks go on each node, and which nodes to keep away from."""

import os
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set

from tuner.dispatch.ray.agent import Node
from tuner.dispatch.ray.cluster import RESOURCE, Cluster, live_devices
from tuner.dispatch.ray.gang import Gang, NodeError
from tuner.dispatch.ray.survey import Survey, survey
from tuner.errors import InputError
from tuner.records import Outcome
from tuner.spec.job import Request
from tuner.trainers.base import Trainer

_GLANCE_S = 2.0  # long enough for Ray to place a group on devices that are free
_FAILED_CHECKS = 3
_SLOW = 2 / 3  # of the other nodes' rate
_KEEPS_FAILING = 2


class GangAllocator:
    def __init__(
        self, request: Request, cluster: Cluster, trainer: Trainer, notify: Callable[[str], None]
    ) -> None:
        self._request, self._cluster, self._trainer = request, cluster, trainer
        self._each, self._notify = ranks_per_node(request, cluster), notify
        self.health = Health(notify)
        self.first: Survey | None = None  # what every later gang must match
        self._surveyed: set[str] = set()

    def new_gang(self) -> Gang:
        return Gang(self._request, self._cluster, self._each)

    def room(self, *, with_doubted: bool = False) -> int:
        """The gangs that the cluster could hold now, if nobody else used it."""
        avoided = self._avoided(with_doubted)
        devices = live_devices(self._request.device)
        counts = [count for node, count in devices.items() if node not in avoided]
        return gangs_that_fit(counts, self._each, self._request.gpus // self._each)

    def should_move(self, gang: Gang) -> bool:
        return any(node.id in self.health.doubted for node in gang.nodes) and self.room() > 0

    def recruit(self, gang: Gang, *, is_needed: bool) -> bool:
        """Places it. A gang that `is_needed` waits for devices, and takes doubted nodes too."""
        while not gang.interrupted.is_set():
            is_sound = self._place(gang, _GLANCE_S, with_doubted=False)
            if not (is_sound or is_needed):
                return False
            try:
                if not is_sound:
                    self._wait_for_any(gang)
                self._check(gang)
                if not (is_sound and self.should_move(gang)):
                    return True
            except NodeError as error:
                self.note(error)
            gang.release()
        return False

    def note(self, error: NodeError) -> None:
        if error.may_pass and self.health.failures(error.node) + 1 < _FAILED_CHECKS:
            self._notify(f"Trying again: {error}")
            self.health.note_trial((), Outcome.INFRA, error.node)
        else:
            self.health.bar(error.node, str(error))

    def _avoided(self, with_doubted: bool) -> Set[str]:
        return self.health.barred.keys() | (() if with_doubted else self.health.doubted)

    def _place(self, gang: Gang, patience_s: float, *, with_doubted: bool) -> bool:
        deadline = time.monotonic() + patience_s

        def is_possible() -> bool:
            return time.monotonic() < deadline and self.room(with_doubted=with_doubted) > 0

        return is_possible() and gang.place(self._avoided(with_doubted), is_possible)

    def _wait_for_any(self, gang: Gang) -> None:
        request = self._request
        unit, patience_s = RESOURCE[request.device], request.spec.trial.startup_timeout
        if self.room(with_doubted=True) and not self.health.doubted:
            self._notify(f"Waiting for {request.gpus} {unit}s to come free")
        if self._place(gang, patience_s, with_doubted=True):
            return
        wanted = f"a trial needs {request.gpus // self._each} nodes with {self._each} {unit}s each"
        if self.room(with_doubted=True):
            raise InputError(
                f"{wanted}, and they did not come free. Free or add devices, "
                "or raise trial.startup_timeout to wait on."
            )
        reasons = [f"  {why}." for why in self.health.barred.values()]
        raise InputError("\n".join([f"{wanted}, and too few are left.", *reasons]))

    def _check(self, gang: Gang) -> None:
        gang.check_installations()
        if trouble := gang.trouble():
            raise trouble
        if all(node.id in self._surveyed for node in gang.nodes):
            return
        found = survey(gang, self._trainer, self._request)
        self.first = self.first or found
        ours, theirs = self.first.hardware, found.hardware
        if (theirs.name, theirs.software) != (ours.name, ours.software):
            software = ", ".join(map(" ".join, theirs.software.items()))
            problem = f"has {theirs.name} with {software}, unlike the nodes that ran before it"
            raise NodeError(gang.nodes[0], problem)
        self._surveyed.update(node.id for node in gang.nodes)
        self.health.note_rates(found.tflops)


class Health:
    """A barred node is never used again in this run; a doubted one, only for want of others."""

    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify, self._lock = notify, threading.Lock()
        self.barred: Mapping[str, str] = {}  # why, by id
        self.doubted: frozenset[str] = frozenset()
        self._failures: Counter[str] = Counter()  # since the node last ran a trial through
        self._tflops: dict[Node, float] = {}
        self._slow: set[Node] = set()

    def bar(self, node: Node, why: str) -> None:
        with self._lock:
            self.barred = {**self.barred, node.id: why}
        self._notify(f"Keeping away: {why}")

    def note_trial(self, nodes: Sequence[Node], outcome: Outcome, blamed: Node | None) -> None:
        with self._lock:
            if outcome is Outcome.OK:
                for node in nodes:
                    del self._failures[node.id]
            if blamed is None:
                return
            self._failures[blamed.id] += 1
            failures = self._failures[blamed.id]
            # The layout gets one more try after an infrastructure fault, so that goes elsewhere.
            if outcome is Outcome.INFRA or failures >= _KEEPS_FAILING:
                self.doubted |= {blamed.id}
        if failures == _KEEPS_FAILING:
            self._notify(f"Node {blamed.host} keeps failing; it is avoided where others are free")

    def failures(self, node: Node) -> int:
        return self._failures[node.id]

    def note_rates(self, tflops: Mapping[Node, float]) -> None:
        with self._lock:
            self._tflops |= tflops
            for node in self._tflops.keys() - self._slow:
                others = [rate for other, rate in self._tflops.items() if other != node]
                if others and (share := self._tflops[node] / statistics.median(others)) < _SLOW:
                    self._slow.add(node)
                    self.doubted |= {node.id}
                    self._notify(
                        f"Node {node.host} computes at {share:.0%} of the others' speed; "
                        "it is avoided where others are free"
                    )


def ranks_per_node(request: Request, cluster: Cluster) -> int:
    """The same number on each node, on as few nodes as can be."""
    gpus, asked = request.gpus, request.gpus_per_node
    for each in [asked] if asked else range(max(cluster.devices, default=0), 0, -1):
        if gpus % each == 0 and sum(count >= each for count in cluster.devices) >= gpus // each:
            return each
    raise InputError(_shortage(request, cluster))


def gangs_that_fit(devices: Sequence[int], each: int, nodes: int) -> int:
    """Each takes `each` devices on `nodes` different nodes."""
    seats = [count // each for count in devices]
    gangs = sum(seats) // nodes
    while sum(min(count, gangs) for count in seats) < gangs * nodes:
        gangs -= 1
    return gangs


def _shortage(request: Request, cluster: Cluster) -> str:
    unit, total = RESOURCE[request.device], sum(cluster.devices)
    wanted = f"--gpus {request.gpus}"
    if request.gpus_per_node:
        wanted += f" with --gpus-per-node {request.gpus_per_node}"
    if cluster.name:
        shapes = sorted(Counter(cluster.devices).items(), reverse=True)
        nodes = ", ".join(f"{nodes} with {count}" for count, nodes in shapes)
        found = f"{cluster.name} has {total} {unit}s (nodes: {nodes})"
    elif request.device == "cpu":
        found = f"this machine takes at most {total} CPU ranks"
    else:
        found = f"this machine has {total or 'no'} GPUs"
        if request.gpu_ids:
            found += f" among those that the command chooses ({','.join(request.gpu_ids)})"
        elif (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            found += f" (CUDA_VISIBLE_DEVICES={visible!r})"
    fixes = ["use a Ray cluster that has enough: --address HOST:PORT"]
    if total >= request.gpus:
        fixes.insert(0, "choose numbers that put the same count of ranks on each node")
    elif total:
        fixes.insert(0, f"ask for fewer: --gpus {total}")
    if request.device == "cuda":
        fixes.append("try the search with no GPU: tune run gpt-tiny --gpus 4 --device cpu")
    return "\n".join([f"{wanted} cannot be placed: {found}. You can:", *(f"  {f}" for f in fixes)])
