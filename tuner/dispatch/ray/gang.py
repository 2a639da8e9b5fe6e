"""A gang: the devices for all the ranks of a trial, reserved together or not at all."""

import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tuner.command.launch import Launch
from tuner.dispatch.node.messages import LEASE_S, Finished, Lost, NodeMessage, NodeTask
from tuner.dispatch.ray.agent import Agent, Node, installation
from tuner.dispatch.ray.cluster import RESOURCE, Cluster
from tuner.errors import InputError
from tuner.spec.job import Request

_POLL_S = 0.25
_STOP_TIMEOUT_S = 10.0
_AGENT_START_S = 120.0
_SAME_INSTALLATION = "Install the same parallelism-tuner[train] in Ray's Python on every node."


class NodeError(InputError):
    """One node cannot be used, though another may do. A transient error is worth a retry."""

    def __init__(self, node: Node, problem: str, *, is_transient: bool = False) -> None:
        super().__init__(f"node {node.host} {problem}")
        self.node, self.is_transient = node, is_transient


class Gang:
    """The devices that run one trial at a time. Later trials reuse the same gang.

    It is "placed" while it holds its devices, from `place` to `release`. It is then a Ray placement
    group with one bundle on each node, where an agent (a Ray actor) runs that node's ranks.
    Consecutive ranks share a node.

    After `place`, call `check_installations`, which fills in `nodes`. Each run is then a `start`,
    `poll` while `is_running`, and `stop`.
    """

    def __init__(self, request: Request, cluster: Cluster, ranks_per_node: int) -> None:
        self._request, self.cluster = request, cluster
        self.ranks_per_node = ranks_per_node
        self.nodes: list[Node] = []
        self.blamed: Node | None = None  # the node suspected of the last failure
        self.interrupted = threading.Event()  # the one part that another thread may touch
        self._group: PlacementGroup | None = None
        self._agents: list[Any] = []
        self._busy: set[int] = set()
        self._lost: set[int] = set()

    @property
    def is_placed(self) -> bool:
        """True while the gang holds its devices."""
        return bool(self._agents)

    @property
    def is_running(self) -> bool:
        """True while some node has not finished the current launch."""
        return bool(self._busy)

    def node_of(self, rank: int) -> Node:
        """Returns the node that runs a global rank."""
        return self.nodes[rank // self.ranks_per_node]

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
            ray.remote(Agent)
            .options(
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, bundle), **options
            )
            .remote(self.cluster.rank_env, request.gpu_ids)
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
            self.nodes = ray.get(asked, timeout=_AGENT_START_S)
        except RayError as error:
            reason = str(error).strip().rpartition("\n")[2]
            raise InputError(
                f"tune did not start on a node: {reason}\n{_SAME_INSTALLATION}"
            ) from None
        ranked = sorted(zip(self.nodes, self._agents, strict=True), key=lambda x: self._order(x[0]))
        self.nodes, self._agents = [node for node, _ in ranked], [agent for _, agent in ranked]
        own, chosen = installation(), self._request.gpu_ids
        for node in self.nodes:
            if node.installation != own:
                found = f"has tune {node.installation} ({node.python}), but this is {own}"
                raise NodeError(node, f"{found}. {_SAME_INSTALLATION.removesuffix('.')}")
            if chosen and not set(node.gpus) <= set(chosen):
                raise InputError(
                    f"the command chooses GPUs {','.join(chosen)}, but Ray gave out "
                    f"{','.join(node.gpus)} on {node.host}. Take the choice out of the command, or "
                    "start Ray with that CUDA_VISIBLE_DEVICES."
                )

    def trouble(self) -> NodeError | None:
        """Returns an error for a node that is lost or whose GPUs are in use, or else None.

        Call it between trials, or the gang's own ranks count as using the GPUs.
        """
        most_mib, nodes = self._request.spec.trial.gpu_in_use, range(len(self._agents))
        answers = self._ask(nodes, lambda agent, _: agent.occupant.remote(most_mib))
        for node, answer in zip(self.nodes, answers, strict=False):
            if isinstance(answer, Lost):
                return NodeError(node, f"was lost: {answer.reason}", is_transient=True)
            if answer:
                fix = "End that process, or raise trial.gpu_in_use if it belongs there"
                problem = f"is not free: {answer}. {fix}"
                return NodeError(node, problem, is_transient=answer.may_leave)
        return None

    def start(self, launch: Launch, solos: Sequence[Launch] = ()) -> list[NodeMessage]:
        """Starts the ranks on every node. The gang must be placed.

        Returns an empty list, or else a `Lost` for each lost node, and then releases the gang.
        `solos` are as in `NodeTask`, and go to the devices in rank order.
        """
        self._busy = set(range(len(self._agents)))
        master = self.nodes[0].address if len(self.nodes) > 1 else "127.0.0.1"
        answers = self._ask([0], lambda agent, _: agent.free_port.remote())
        if not (lost := _lost(answers)):
            secrets = {k: os.environ[k] for k in launch.needed_secrets if k in os.environ}
            port, each, gpus = answers[0], self.ranks_per_node, self._request.gpus

            def task(node: int) -> NodeTask:
                own = tuple(solos[node * each : (node + 1) * each]) if solos else None
                return NodeTask(
                    launch, node, each, gpus, master, port, str(Path.cwd()), secrets, own
                )

            answers = self._ask(sorted(self._busy), lambda agent, n: agent.start.remote(task(n)))
            lost = _lost(answers)
        if lost:
            self.release()
        return [self._with_host(each) for each in lost]

    def poll(self) -> list[NodeMessage]:
        """Returns the running nodes' new messages. Releases the gang if a node is lost."""
        nodes = sorted(self._busy)
        answers = self._ask(nodes, lambda agent, _: agent.poll.remote(_POLL_S))
        messages: list[NodeMessage] = []
        for node, answer in zip(nodes, answers, strict=True):
            for item in [answer] if isinstance(answer, Lost) else answer:
                if isinstance(item, Finished):
                    self._busy.discard(node)
                elif isinstance(item, Lost):
                    messages.append(self._with_host(Lost(item.reason, node * self.ranks_per_node)))
                else:
                    messages.append(item)
        if _lost(messages):
            self.release()
        return messages

    def stop(self) -> Iterator[NodeMessage]:
        """Ends the ranks on every node, and yields their last messages.

        Nothing happens until it is iterated. If the ranks do not end in time, it releases the gang.
        """
        self._ask(sorted(self._busy), lambda agent, _: agent.stop.remote())
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        while self._busy and time.monotonic() < deadline:
            yield from self.poll()
        if self._busy:
            self.release()

    def release(self) -> None:
        """Ends all that runs and gives the devices back. `place` reserves them again."""
        agents = [agent for node, agent in enumerate(self._agents) if node not in self._lost]
        group, self._group = self._group, None
        self._agents, self._busy, self._lost = [], set(), set()
        if agents:
            closing = [agent.close.remote() for agent in agents]
            ray.wait(closing, num_returns=len(closing), timeout=_STOP_TIMEOUT_S)
        if group is not None:
            with suppress(RayError):
                remove_placement_group(group)

    def _ask(self, nodes: Sequence[int], call: Callable[[Any, int], Any]) -> list[Any]:
        """Calls several agents at once. Returns each answer, or `Lost` in its place.

        `nodes` are indices of the gang's nodes. `call(agent, index)` makes one remote call.
        """
        pending = [call(self._agents[node], node) for node in nodes]
        deadline = time.monotonic() + LEASE_S
        answers = []
        for node, answer in zip(nodes, pending, strict=True):
            try:
                answers.append(ray.get(answer, timeout=max(0.1, deadline - time.monotonic())))
            except RayError as error:
                reason = f"its agent is gone ({type(error).__name__})"
                if isinstance(error, GetTimeoutError):
                    reason = f"no answer in {LEASE_S:g} s"
                answers.append(Lost(reason, node * self.ranks_per_node))
                self._lost.add(node)
        return answers

    def _with_host(self, lost: Lost) -> NodeMessage:
        """Returns `lost` with its node's host name added to the reason."""
        return Lost(f"node {self.node_of(lost.rank).host} was lost: {lost.reason}", lost.rank)

    def _order(self, node: Node) -> tuple[int, list[str | int]]:
        """Orders nodes as the scheduler and exported scripts do; else by name, n2 before n10."""
        hosts = self.cluster.hosts
        place = hosts.index(node.host) if node.host in hosts else node.place or 0
        parts = re.split(r"(\d+)", f"{node.host} {node.address}")
        return place, [int(part) if part.isdecimal() else part for part in parts]


def _lost(answers: Sequence[object]) -> list[Lost]:
    return [answer for answer in answers if isinstance(answer, Lost)]
