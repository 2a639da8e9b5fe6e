"""A gang: the devices for all the ranks of a launch, on this machine or on a cluster."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from tuner.command.launch import Launch
from tuner.dispatch.node.agent import Agent, Node
from tuner.dispatch.node.messages import Finished, Lost, NodeMessage, NodeTask, TraceSteps
from tuner.errors import InputError

STOP_TIMEOUT_S = 10.0
T = TypeVar("T")


class NodeError(InputError):
    """One node cannot be used, though another may do. A transient error is worth a retry."""

    def __init__(self, node: Node, problem: str, *, is_transient: bool = False) -> None:
        super().__init__(f"node {node.host} {problem}")
        self.node, self.is_transient = node, is_transient


class Gang:
    """The devices that run one launch at a time, with an agent on each node.

    Consecutive ranks share a node. Each run is a `start`, `poll` while `is_running`, and `stop`,
    which a `Supervisor` does. A GPU that holds over `gpu_in_use` MiB between runs is not free.
    """

    def __init__(self, ranks_per_node: int, gpu_in_use: float = math.inf) -> None:
        self.ranks_per_node, self._gpu_in_use = ranks_per_node, gpu_in_use
        self.nodes: list[Node] = []
        self.slurm_memory_mib: int | None = None  # as in `Hardware`
        self.blamed: Node | None = None  # the node suspected of the last failure
        self.interrupted = threading.Event()  # the one part that another thread may touch
        self._busy: set[int] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        """Ends all that runs, and gives the devices back."""
        raise NotImplementedError

    def _call(self, calls: Mapping[int, Callable[[Agent], T]]) -> Sequence[T | Lost]:
        """Calls the agents of these node indices at once. `Lost` stands for a missing answer."""
        raise NotImplementedError

    @property
    def size(self) -> int:
        """The number of ranks."""
        return len(self.nodes) * self.ranks_per_node

    @property
    def is_running(self) -> bool:
        """True while some node has not finished the current launch."""
        return bool(self._busy)

    def node_of(self, rank: int) -> Node:
        """Returns the node that runs a global rank."""
        return self.nodes[rank // self.ranks_per_node]

    def ask(self, question: Callable[[Agent], T]) -> dict[Node, T]:
        """Calls a function on every node, and returns its answers. Raises `NodeError`."""
        answers, found = self._call(dict.fromkeys(range(len(self.nodes)), question)), {}
        for node, answer in zip(self.nodes, answers, strict=True):
            if isinstance(answer, Lost):
                raise NodeError(node, f"was lost: {answer.reason}", is_transient=True)
            found[node] = answer
        return found

    def trouble(self) -> NodeError | None:
        """Returns an error for a node that is lost or whose GPUs are in use, or else None.

        Call it between trials, or the gang's own ranks count as using the GPUs.
        """
        try:
            occupants = self.ask(partial(Agent.occupant, most_mib=self._gpu_in_use))
        except NodeError as error:
            return error
        for node, found in occupants.items():
            if found:
                fix = "End that process, or raise trial.gpu_in_use if it belongs there"
                return NodeError(node, f"is not free: {found}. {fix}", is_transient=found.may_leave)
        return None

    def start(self, launch: Launch, solos: Sequence[Launch] = ()) -> list[NodeMessage]:
        """Starts the ranks on every node, and returns a `Lost` for each node that could not.

        `solos` are as in `NodeTask`, and go to the devices in rank order.
        """
        self._busy = set(range(len(self.nodes)))
        master = self.nodes[0].address if len(self.nodes) > 1 else "127.0.0.1"
        (port,) = self._call({0: Agent.free_port})
        if isinstance(port, Lost):
            return self._received([0], [port])
        secrets = {k: os.environ[k] for k in launch.needed_secrets if k in os.environ}
        each, folder, calls = self.ranks_per_node, str(Path.cwd()), {}
        for node in sorted(self._busy):
            first = node * each
            own = tuple(solos[first : first + each]) if solos else None
            task = NodeTask(launch, first, each, self.size, master, port, folder, secrets, own)
            calls[node] = partial(Agent.start, task=task)
        return self._received(list(calls), self._call(calls))

    def poll(self) -> list[NodeMessage]:
        """Waits briefly, and returns the running nodes' new messages."""
        nodes = sorted(self._busy)
        return self._received(nodes, self._call(dict.fromkeys(nodes, Agent.poll)))

    def trace_steps(self) -> None:
        """Asks the running ranks for a trace. A node that is lost shows at the next poll."""
        self._call(dict.fromkeys(sorted(self._busy), partial(Agent.send, message=TraceSteps())))

    def stop(self) -> Iterator[NodeMessage]:
        """Ends the ranks on every node, and yields their last messages.

        Nothing happens until it is iterated. If the ranks do not end in time, it releases the gang.
        """
        self._call(dict.fromkeys(sorted(self._busy), Agent.stop))
        deadline = time.monotonic() + STOP_TIMEOUT_S
        while self._busy and time.monotonic() < deadline:
            yield from self.poll()
        if self._busy:
            self.release()

    def _received(
        self, nodes: Sequence[int], answers: Sequence[list[NodeMessage] | Lost | None]
    ) -> list[NodeMessage]:
        """Returns the messages in these nodes' answers. Releases the gang if a node is lost."""
        messages: list[NodeMessage] = []
        for node, answer in zip(nodes, answers, strict=True):
            for item in [answer] if isinstance(answer, Lost) else answer or ():
                if isinstance(item, Finished):
                    self._busy.discard(node)
                elif isinstance(item, Lost):
                    reason = f"node {self.nodes[node].host} was lost: {item.reason}"
                    messages.append(Lost(reason, node * self.ranks_per_node))
                else:
                    messages.append(item)
        if any(isinstance(each, Lost) for each in messages):
            self.release()
        return messages


class LocalGang(Gang):
    """These GPUs of this machine, or its cores. It needs no Ray.

    `ranks_per_node` may change between launches, which still share one rank server.
    """

    def __init__(self, gpus: Sequence[str] = (), ranks: int = 1) -> None:
        super().__init__(ranks)
        self._agent = Agent(os.environ, gpus)
        self.nodes = [self._agent.describe()]

    def release(self) -> None:
        self._busy = set()
        self._agent.close()

    def _call(self, calls: Mapping[int, Callable[[Agent], T]]) -> Sequence[T | Lost]:
        return [call(self._agent) for call in calls.values()]
