"""Reserving a gang: how many ranks go on each node, and which nodes to keep away from.

A gang is the set of devices that runs one trial at a time; it is "placed" while it holds them. A
barred node is never used again in this run, and a doubted one only if no other is free. A survey
runs a survey on a gang's ranks to learn their hardware, software and speed.
"""

import os
import statistics
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set

from tuner.adapters.base import Trainer
from tuner.dispatch.gang import NodeError
from tuner.dispatch.node.agent import Node
from tuner.dispatch.ray.cluster import RESOURCE, Cluster, live_devices
from tuner.dispatch.ray.gang import RayGang
from tuner.dispatch.survey import Survey, survey
from tuner.errors import InputError, Notify
from tuner.knobs.layout import Layout
from tuner.spec.job import Request
from tuner.spec.units import counted

_QUICK_PLACEMENT_S = 2.0  # long enough for Ray to place a group on devices that are free
_MOST_FAILED_CHECKS = 3
_SLOW_SHARE = 2 / 3  # a node is slow below this share of the other nodes' median TFLOP/s
_KEEPS_FAILING = 2  # faults since its last success after which a node is doubted


class GangAllocator:
    """Places gangs on healthy nodes, and checks that all have the same hardware and software."""

    def __init__(
        self, request: Request, cluster: Cluster, trainer: Trainer, notify: Notify
    ) -> None:
        self._request, self._cluster, self._trainer = request, cluster, trainer
        self._per_node, self._notify = ranks_per_node(request, cluster), notify
        self.health = NodeHealth(notify)
        self.first: Survey | None = None  # the first gang's, which every later gang must match
        self._surveyed: set[str] = set()

    def new_gang(self) -> RayGang:
        """Returns a gang that holds no devices yet. `recruit` reserves them.

        Once placed it can run many trials, one after another, until the caller releases it.
        """
        return RayGang(self._request, self._cluster, self._per_node)

    def room(self, *, with_doubted: bool = False) -> int:
        """Returns how many gangs the cluster's usable nodes could hold, if all were free."""
        avoided = self._avoided(with_doubted)
        devices = live_devices(self._request.device)
        counts = [count for node, count in devices.items() if node not in avoided]
        return gangs_that_fit(counts, self._per_node, self._request.gpus // self._per_node)

    def should_move(self, gang: RayGang) -> bool:
        """Returns True if the gang is on a doubted node and would fit on undoubted ones."""
        return any(node.id in self.health.doubted for node in gang.nodes) and self.room() > 0

    def recruit(self, gang: RayGang, *, is_needed: bool) -> bool:
        """Places the gang and checks its nodes, moving on if one fails. Returns True if placed.

        A gang that `is_needed` waits for devices, accepts doubted nodes too, and raises
        `InputError` if none come. Any other gives up unless devices are free now.
        """
        while not gang.interrupted.is_set():
            is_on_trusted_nodes = self._place(gang, _QUICK_PLACEMENT_S, with_doubted=False)
            if not (is_on_trusted_nodes or is_needed):
                return False
            try:
                if not is_on_trusted_nodes:
                    self._wait_for_any(gang)
                self._check(gang)
                if not (is_on_trusted_nodes and self.should_move(gang)):
                    return True
            except NodeError as error:
                self.note(error)
            gang.release()
        return False

    def note(self, error: NodeError) -> None:
        """Records a node's failed check, and bars the node unless a retry may succeed."""
        if error.is_transient and self.health.faults(error.node) + 1 < _MOST_FAILED_CHECKS:
            self._notify(f"Trying again: {error}")
            self.health.note_failure(error.node)
        else:
            self.health.bar(error.node, str(error))

    def _avoided(self, with_doubted: bool) -> Set[str]:
        """The ids of the nodes not to use: barred ones, and doubted ones unless `with_doubted`."""
        return self.health.barred.keys() | (() if with_doubted else self.health.doubted)

    def _place(self, gang: RayGang, timeout_s: float, *, with_doubted: bool) -> bool:
        """Places the gang, waiting up to `timeout_s` for free devices. Returns True if placed."""
        deadline = time.monotonic() + timeout_s

        # An autoscaler adds nodes only for a pending group, so the first is asked for regardless.
        may_grow = with_doubted and self._awaits_nodes()

        def is_possible() -> bool:
            has_room = may_grow or self.room(with_doubted=with_doubted) > 0
            return has_room and time.monotonic() < deadline

        return is_possible() and gang.place(self._avoided(with_doubted), is_possible)

    def _awaits_nodes(self) -> bool:
        """True if the user's cluster has yet to be large enough for a first gang."""
        is_first = self.first is None and not self.health.barred
        return self._cluster.may_grow and is_first and not self.room(with_doubted=True)

    def _wait_for_any(self, gang: RayGang) -> None:
        """Places the gang on any nodes that are not barred, or raises `InputError`.

        It waits up to `trial.startup_timeout` for their devices to come free.
        """
        request = self._request
        unit, timeout_s = RESOURCE[request.device], request.spec.trial.startup_timeout
        nodes = request.gpus // self._per_node
        wanted = f"a trial needs {counted(nodes, 'node')} with {counted(self._per_node, unit)} each"
        if self._awaits_nodes():
            self._notify(f"Waiting up to {timeout_s:g} s for an autoscaler to add nodes: {wanted}")
        elif self.room(with_doubted=True) and not self.health.doubted:
            self._notify(f"Waiting for {counted(request.gpus, unit)} to come free")
        if self._place(gang, timeout_s, with_doubted=True):
            return
        if self.room(with_doubted=True) or self._awaits_nodes():
            raise InputError(
                f"{wanted}, and they did not come free. Free or add devices, "
                "or raise trial.startup_timeout to wait on."
            )
        reasons = [f"  {why}." for why in self.health.barred.values()]
        raise InputError("\n".join([f"{wanted}, and too few are left.", *reasons]))

    def _check(self, gang: RayGang) -> None:
        """Checks a placed gang's installation and GPUs, and surveys it if a node is new."""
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


class NodeHealth:
    """Tracks which nodes to avoid.

    A barred node is never used again in this run. A doubted one is used only if no other is free.
    """

    def __init__(self, notify: Notify) -> None:
        self._notify, self._lock = notify, threading.RLock()
        self.barred: Mapping[str, str] = {}  # the reason, by node id
        self.doubted: frozenset[str] = frozenset()
        # Each node's failures since its last success: a crash's layout, or None for the site's.
        self._failures = defaultdict[Node, list[Layout | None]](list)
        self._good_nodes, self._good_layouts = set[Node](), set[Layout]()
        self._named: set[tuple[Node, str]] = set()  # with the kind of doubt
        self._tflops: dict[Node, float] = {}

    def bar(self, node: Node, why: str) -> None:
        """Excludes a node for the rest of this run, and tells the user why."""
        with self._lock:
            self.barred = {**self.barred, node.id: why}
        self._notify(f"Keeping away: {why}")

    def note_success(self, nodes: Sequence[Node], layout: Layout) -> None:
        """Clears these nodes' failures. Other nodes' crashes on this layout were then their own."""
        with self._lock:
            self._good_nodes.update(nodes)
            self._good_layouts.add(layout)
            for node in nodes:
                self._failures.pop(node, None)
            self._doubt_the_failing()

    def note_failure(self, node: Node, crashed: Layout | None = None) -> None:
        """Records an unexplained crash of a layout, or else an infrastructure fault."""
        with self._lock:
            self._failures[node].append(crashed)
            if crashed is None:  # the layout gets one more try, which should go elsewhere
                self.doubted |= {node.id}
            self._doubt_the_failing()

    def faults(self, node: Node) -> int:
        """Counts the node's failures since its last success, but for those a layout explains.

        A layout that has never run explains its crash on a node where others have.
        """
        with self._lock:
            return sum(
                layout is None or layout in self._good_layouts or node not in self._good_nodes
                for layout in self._failures.get(node, ())
            )

    def note_rates(self, tflops: Mapping[Node, float]) -> None:
        """Records nodes' matmul TFLOP/s, and doubts any node much slower than the others."""
        with self._lock:
            self._tflops |= tflops
            for node, own in self._tflops.items():
                others = [rate for other, rate in self._tflops.items() if other != node]
                if (share := own / statistics.median(others or [own])) < _SLOW_SHARE:
                    self._doubt(node, "slow", f"computes at {share:.0%} of the others' speed")

    def _doubt_the_failing(self) -> None:
        for node in self._failures:
            if self.faults(node) >= _KEEPS_FAILING:
                self._doubt(node, "failing", "keeps failing")

    def _doubt(self, node: Node, kind: str, why: str) -> None:
        """Doubts a node, and tells the user once for each kind of doubt."""
        self.doubted |= {node.id}
        if (node, kind) not in self._named:
            self._named.add((node, kind))
            self._notify(f"Node {node.host} {why}; it is avoided where others are free")


def ranks_per_node(request: Request, cluster: Cluster) -> int:
    """Returns the ranks to put on each node: as asked, or else evenly on the fewest nodes."""
    gpus, asked = request.gpus, request.gpus_per_node
    if asked and gpus % asked == 0 and cluster.may_grow:
        return asked
    for each in [asked] if asked else range(max(cluster.devices, default=0), 0, -1):
        if gpus % each == 0 and sum(count >= each for count in cluster.devices) >= gpus // each:
            return each
    raise InputError(_shortage_message(request, cluster))


def gangs_that_fit(devices: Sequence[int], each: int, nodes: int) -> int:
    """Returns how many gangs fit, if a gang takes `each` devices on `nodes` different nodes.

    `devices` has the number of devices on each node of the cluster.
    """
    slots = [count // each for count in devices]
    gangs = sum(slots) // nodes
    while sum(min(count, gangs) for count in slots) < gangs * nodes:
        gangs -= 1
    return gangs


def _shortage_message(request: Request, cluster: Cluster) -> str:
    """Explains why the requested GPUs cannot be placed, and what the user can do."""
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
        found = f"this machine has {counted(total, 'GPU') if total else 'no GPUs'}"
        if request.gpu_ids:
            found += f" among those that the command chooses ({','.join(request.gpu_ids)})"
        elif (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            found += f" (CUDA_VISIBLE_DEVICES={visible!r})"
    fixes = ["use a Ray cluster that has enough: --address HOST:PORT"]
    if total >= request.gpus:
        fixes.insert(0, "choose numbers that put the same count of ranks on each node")
    elif total:
        fixes.insert(0, f"ask for fewer: --gpus {total}")
    if cluster.may_grow and not request.gpus_per_node:
        fixes.append(
            "if the cluster scales up on demand, have tune ask for nodes: --gpus-per-node N"
        )
    if request.device == "cuda":
        fixes.append("try the search with no GPU: tune run gpt-tiny --gpus 2 --device cpu")
    return "\n".join([f"{wanted} cannot be placed: {found}. You can:", *(f"  {f}" for f in fixes)])
