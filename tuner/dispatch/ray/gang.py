"""A gang on a Ray cluster: its devices are reserved together or not at all."""

import os
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from typing import Any

import psutil
import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tuner.dispatch.gang import STOP_TIMEOUT_S, Gang, NodeError, T
from tuner.dispatch.node.agent import Agent, Node, installation
from tuner.dispatch.node.gpus import in_order
from tuner.dispatch.node.messages import LEASE_S, Lost
from tuner.dispatch.ray.cluster import RESOURCE, Cluster
from tuner.dispatch.ray.private_ray import SHELL_PID
from tuner.errors import InputError
from tuner.spec.job import Request

_AGENT_START_S = 120.0
_SAME_INSTALLATION = "Install the same parallelism-tuner[train] in Ray's Python on every node"


class RayGang(Gang):
    """A placement group with one bundle on each node, where a `RayAgent` runs that node's ranks.

    It is "placed" while it holds its devices, from `place` to `release`, and later trials reuse it.
    After `place`, call `check_installations`, which fills in `nodes`.
    """

    def __init__(self, request: Request, cluster: Cluster, ranks_per_node: int) -> None:
        super().__init__(ranks_per_node, request.spec.trial.gpu_in_use)
        self._request, self._cluster = request, cluster
        self.slurm_memory_mib = cluster.slurm_memory_mib
        self._group: PlacementGroup | None = None
        self._agents: list[Any] = []
        self._lost: set[int] = set()

    @property
    def is_placed(self) -> bool:
        """True while the gang holds its devices."""
        return bool(self._agents)

    def place(self, avoiding: Set[str], keep_waiting: Callable[[], bool]) -> bool:
        """Reserves the devices and starts the agents, on nodes whose ids are not in `avoiding`.

        Returns False if it is interrupted, or `keep_waiting` gives up, before the devices come
        free.
        """
        request, each = self._request, self.ranks_per_node
        resource, nodes = RESOURCE[request.device], request.gpus // each
        selectors = [{"ray.io/node-id": f"!in({','.join(avoiding)})"}] * nodes
        self._group = placement_group(
            [{resource: each}] * nodes,
            strategy="STRICT_SPREAD",
            bundle_label_selector=selectors if avoiding else None,
        )
        while not self._group.wait(1):  # in short waits, which Ctrl-C cannot break
            if self.interrupted.is_set() or not keep_waiting():
                self.release()
                return False
        options = {"num_cpus": 0, f"num_{resource.lower()}s": each}
        self._agents = [
            ray.remote(RayAgent)
            .options(
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, bundle), **options
            )
            .remote(self._cluster.rank_env, request.gpu_ids)
            for bundle in range(nodes)
        ]
        return True

    def check_installations(self) -> None:
        """Fills in `nodes`, in rank order, and checks each one's tune source and GPUs.

        Raises `NodeError` if a node has other tune code than this process, and `InputError` if an
        agent does not start or has GPUs that the user's command did not choose.
        """
        try:
            asked = [agent.describe.remote() for agent in self._agents]
            agents = dict(zip(ray.get(asked, timeout=_AGENT_START_S), self._agents, strict=True))
        except RayError as error:
            reason = str(error).strip().rpartition("\n")[2]
            raise InputError(
                f"tune did not start on a node: {reason}\n{_SAME_INSTALLATION}."
            ) from None
        self.nodes = sorted(agents, key=self._order)
        self._agents = [agents[node] for node in self.nodes]
        own, chosen = installation(), self._request.gpu_ids
        for node in self.nodes:
            if node.installation != own:
                found = f"has tune {node.installation} ({node.python}), but this is {own}"
                raise NodeError(node, f"{found}. {_SAME_INSTALLATION}")
            if chosen and not set(node.gpus) <= set(chosen):
                raise InputError(
                    f"the command chooses GPUs {','.join(chosen)}, but Ray gave out "
                    f"{','.join(node.gpus)} on {node.host}. Take the choice out of the command, or "
                    "start Ray with that CUDA_VISIBLE_DEVICES."
                )

    def trouble(self) -> NodeError | None:
        return super().trouble() if self.is_placed else None

    def release(self) -> None:
        agents = [agent for node, agent in enumerate(self._agents) if node not in self._lost]
        group, self._group = self._group, None
        self._agents, self._busy, self._lost = [], set(), set()
        if agents:
            closing = [agent.call.remote(Agent.close) for agent in agents]
            ray.wait(closing, num_returns=len(closing), timeout=STOP_TIMEOUT_S)
        if group is not None:
            with suppress(RayError):
                remove_placement_group(group)

    def _call(self, calls: Mapping[int, Callable[[Agent], T]]) -> Sequence[T | Lost]:
        pending = {node: self._agents[node].call.remote(call) for node, call in calls.items()}
        deadline = time.monotonic() + LEASE_S
        answers = []
        for node, answer in pending.items():
            try:
                answers.append(ray.get(answer, timeout=max(0.1, deadline - time.monotonic())))
            except RayError as error:
                reason = f"its agent is gone ({type(error).__name__})"
                if isinstance(error, GetTimeoutError):
                    reason = f"no answer in {LEASE_S:g} s"
                answers.append(Lost(reason))
                self._lost.add(node)
        return answers

    def _order(self, node: Node) -> tuple[int, list[str | int]]:
        """Orders nodes as the scheduler and exported scripts do; else by name, n2 before n10."""
        hosts = self._cluster.hosts
        place = hosts.index(node.host) if node.host in hosts else node.place or 0
        parts = re.split(r"(\d+)", f"{node.host} {node.address}")
        return place, [int(part) if part.isdecimal() else part for part in parts]


class RayAgent(Agent):
    """The Ray actor that holds one node's devices for a gang.

    A running task is on a lease: if the driver does not call for `LEASE_S`, its ranks are ended.
    `restore_env` are variables to set for the ranks over this node's own. `chosen_gpus` are those
    that the user's command asks for, if any, and give the order of the local ranks.
    """

    def __init__(self, restore_env: Mapping[str, str], chosen_gpus: Sequence[str]) -> None:
        # The environment at process start: Ray has since changed thread counts, GPUs and more.
        shell = psutil.Process(int(os.environ.get(SHELL_PID, os.getpid()))).environ()
        listed = chosen_gpus or shell.get("CUDA_VISIBLE_DEVICES", "").replace(" ", "").split(",")
        super().__init__(shell, in_order(ray.get_gpu_ids(), listed))
        self._env |= restore_env
        self._place = shell.get("OMPI_COMM_WORLD_RANK")
        self._heard_at, self._lock = time.monotonic(), threading.Lock()
        threading.Thread(target=self._enforce_lease, daemon=True).start()

    def describe(self) -> Node:
        return replace(
            super().describe(),
            id=ray.get_runtime_context().get_node_id(),
            address=ray.util.get_node_ip_address(),
            place=int(self._place) if self._place else None,
        )

    def call(self, function: Callable[[Agent], T]) -> T:
        """Returns what the driver's function gives for this agent, and renews the lease."""
        with self._lock:
            answer = function(self)
            self._heard_at = time.monotonic()
            return answer

    def _enforce_lease(self) -> None:
        """Ends the ranks whenever the driver has not called for `LEASE_S` seconds."""
        while True:
            time.sleep(1)
            with self._lock:
                if self._is_running and time.monotonic() - self._heard_at > LEASE_S:
                    self.close()
