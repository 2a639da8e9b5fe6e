"""All the ranks of a trial, placed together or not at all. It stays placed between trials."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tuner.dispatch.agent import Agent, Node, installation
from tuner.dispatch.cluster import RESOURCE, Cluster
from tuner.dispatch.messages import LEASE_S, Finished, Lost, News, NodeTask
from tuner.errors import InputError
from tuner.spec.job import Request
from tuner.trainers.launch import Launch

_POLL_S = 0.25
_STOP_TIMEOUT_S = 10.0
_SAME_INSTALLATION = "Install the same parallelism-tuner[train] in Ray's Python on every node."


class Gang:
    """One bundle and one agent for each node, so that consecutive ranks share a node."""

    def __init__(self, request: Request, cluster: Cluster, ranks_per_node: int) -> None:
        self._request, self._cluster = request, cluster
        self.ranks_per_node = ranks_per_node
        self.nodes: list[Node] = []
        self._group: PlacementGroup | None = None
        self._agents: list[Any] = []
        self._busy: set[int] = set()

    @property
    def is_running(self) -> bool:
        return bool(self._busy)

    def host_of(self, rank: int) -> str:
        return self.nodes[rank // self.ranks_per_node].host

    def place(self) -> None:
        if self._group is not None:
            return
        request, each = self._request, self.ranks_per_node
        resource, nodes = RESOURCE[request.device], request.gpus // each
        timeout_s = request.spec.trial.startup_timeout
        self._group = placement_group([{resource: each}] * nodes, strategy="STRICT_SPREAD")
        if not self._wait_for_devices(self._group, timeout_s):
            free = ray.available_resources().get(resource, 0)
            raise InputError(
                f"{nodes} nodes with {each} free {resource}s each did not come up; the cluster has "
                f"{free:g} free. Free or add devices, or raise trial.startup_timeout to wait on."
            )
        options = {"num_cpus": 0, f"num_{resource.lower()}s": each}
        self._agents = [
            ray.remote(Agent)
            .options(
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, bundle), **options
            )
            .remote(self._cluster.rank_env)
            for bundle in range(nodes)
        ]
        self._check_installations(timeout_s)

    def start(self, launch: Launch) -> list[News]:
        self._busy = set(range(len(self._agents)))
        master = self.nodes[0].address if len(self.nodes) > 1 else "127.0.0.1"
        answers = self._ask([0], lambda agent, _: agent.free_port.remote())
        if not (lost := _lost(answers)):
            secrets = {name: os.environ[name] for name in launch.secrets if name in os.environ}
            port, each, gpus = answers[0], self.ranks_per_node, self._request.gpus
            answers = self._ask(
                sorted(self._busy),
                lambda agent, node: agent.start.remote(
                    NodeTask(launch, node, each, gpus, master, port, str(Path.cwd()), secrets)
                ),
            )
            lost = _lost(answers)
        if lost:
            self.release()
        return lost

    def poll(self) -> list[News]:
        nodes = sorted(self._busy)
        answers = self._ask(nodes, lambda agent, _: agent.poll.remote(_POLL_S))
        news: list[News] = []
        for node, answer in zip(nodes, answers, strict=True):
            for item in [answer] if isinstance(answer, Lost) else answer:
                if isinstance(item, Finished):
                    self._busy.discard(node)
                elif isinstance(item, Lost):
                    news.append(Lost(f"node {self.nodes[node].host} was lost: {item.reason}"))
                else:
                    news.append(item)
        if _lost(news):
            self.release()
        return news

    def stop(self) -> Iterator[News]:
        """End the ranks on every node, and give the last of their output."""
        self._ask(sorted(self._busy), lambda agent, _: agent.stop.remote())
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        while self._busy and time.monotonic() < deadline:
            yield from self.poll()
        if self._busy:
            self.release()

    def release(self) -> None:
        """End all that runs and give the devices back. `place` takes them again."""
        agents, group = self._agents, self._group
        self._agents, self._group, self._busy = [], None, set()
        if agents:
            closing = [agent.close.remote() for agent in agents]
            ray.wait(closing, num_returns=len(closing), timeout=_STOP_TIMEOUT_S)
        if group is not None:
            with suppress(RayError):
                remove_placement_group(group)

    def _ask(self, nodes: Sequence[int], call: Callable[[Any, int], Any]) -> list[Any]:
        """Each node's answer, or `Lost`."""
        pending = [call(self._agents[node], node) for node in nodes]
        deadline = time.monotonic() + LEASE_S
        answers = []
        for answer in pending:
            try:
                answers.append(ray.get(answer, timeout=max(1.0, deadline - time.monotonic())))
            except GetTimeoutError:
                answers.append(Lost(f"no answer in {LEASE_S:g} s"))
            except RayError as error:
                answers.append(Lost(f"its agent is gone ({type(error).__name__})"))
        return answers

    @staticmethod
    def _wait_for_devices(group: PlacementGroup, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        while not group.wait(1):  # in short waits, which Ctrl-C cannot break
            if time.monotonic() > deadline:
                return False
        return True

    def _check_installations(self, timeout_s: float) -> None:
        try:
            asked = [agent.describe.remote() for agent in self._agents]
            self.nodes = ray.get(asked, timeout=max(timeout_s, LEASE_S))
        except RayError as error:
            reason = str(error).strip().rpartition("\n")[2]
            raise InputError(
                f"tune did not start on a node: {reason}\n{_SAME_INSTALLATION}"
            ) from None
        own = installation()
        for node in self.nodes:
            if node.installation != own:
                raise InputError(
                    f"node {node.host} has tune {node.installation} ({node.python}), "
                    f"but this is {own}. {_SAME_INSTALLATION}"
                )


def _lost(answers: Sequence[object]) -> list[News]:
    return [answer for answer in answers if isinstance(answer, Lost)]
