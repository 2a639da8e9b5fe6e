"""An agent: the owner of one node's rank server, which relays between it and the driver.

The driver is the `tune` process, and the rank server is the process that forks the node's ranks.
An agent runs in the driver for its own machine, or as a Ray actor on a node of a cluster.
"""

import hashlib
import os
import pickle
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import tuner
from tuner.command.shell import speed_variables, without_job_step
from tuner.dispatch.node.gpus import Occupant, first_occupant, visible_gpus
from tuner.dispatch.node.keeper import RANK_SERVER, SupervisedProcess
from tuner.dispatch.node.messages import (
    LEASE_S,
    Finished,
    Lost,
    NodeMessage,
    NodeTask,
    Stop,
    TraceSteps,
)

_POLL_S = 0.25
_POLL_BYTES = 2**18  # in one answer, so that reading a flood never keeps the driver past the lease
_RELEASE_S = 3.0  # a killed process's GPU memory can take a moment to come back
_SLOW_RELEASE_S = 10.0  # for memory that no live process owns; shorter than the lease
_SET_BY_RAY = ("RAY_", "SPT_NOENV", "PYTHONBREAKPOINT")


@dataclass(frozen=True)
class Node:
    """A node of a gang, as its agent describes it."""

    id: str  # Ray's node id, or else the host's name
    host: str
    address: str
    python: str
    installation: str
    place: int | None = None  # its index in mpirun's list of hosts
    gpus: tuple[str, ...] = ()  # this agent's, by local rank
    cores: int = 1
    shell: tuple[tuple[str, str], ...] = ()  # its environment variables that affect speed


def installation() -> str:
    """Returns tune's version with a hash of its source, which differs if any code does."""
    files = sorted(Path(tuner.__file__).parent.rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    return f"{tuner.__version__}+{digest[:12]}"


def node_cores() -> int:
    """Returns the CPU cores that Slurm gave this node, or else that this process may use."""
    return int(os.environ.get("SLURM_CPUS_ON_NODE") or len(os.sched_getaffinity(0)))


class Agent:
    """Runs tasks on `gpus`, or on CPU if there are none. `shell` is the user's environment."""

    def __init__(self, shell: Mapping[str, str], gpus: Sequence[str]) -> None:
        self._gpus = tuple(gpus)
        # Ranks have no use for Ray, and must not see its token.
        self._env = {
            k: v for k, v in without_job_step(shell).items() if not k.startswith(_SET_BY_RAY)
        }
        self._env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        self._env["PYTHONUNBUFFERED"] = "1"  # a killed rank's last lines are the ones that matter
        self._server: SupervisedProcess | None = None
        self._server_env: Mapping[str, str] = {}
        self._is_running = False

    def describe(self) -> Node:
        """Returns this node's identity, installation and devices."""
        return Node(
            id=socket.gethostname(),
            host=os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
            address="127.0.0.1",
            python=sys.executable,
            installation=installation(),
            gpus=self._gpus,
            cores=node_cores(),
            shell=tuple(speed_variables(self._env).items()),
        )

    def occupant(self, most_mib: float) -> Occupant | None:
        """Returns what uses over `most_mib` MiB on one of this agent's GPUs, or None.

        It first waits a few seconds for that memory to be freed.
        """
        began, gpus = time.monotonic(), visible_gpus(",".join(self._gpus))
        while found := first_occupant(gpus, most_mib):
            if time.monotonic() - began > (_SLOW_RELEASE_S if found.may_leave else _RELEASE_S):
                break
            time.sleep(0.2)
        return found

    def free_port(self) -> int:
        """Returns a TCP port that is free on this node."""
        with socket.socket() as probe:
            probe.bind(("", 0))
            return int(probe.getsockname()[1])

    def start(self, task: NodeTask) -> None:
        """Sends a task to the rank server, starting one if needed."""
        # Libraries read their variables as they load, so another environment is a new server.
        env = {**task.launch.defaults, **self._env, **task.launch.env}
        if self._server is None or self._server_env != env:
            self.close()
            self._server, self._server_env = SupervisedProcess.of_module(RANK_SERVER, env), env
        self._is_running = True
        self.send(task)

    def stop(self) -> None:
        """Asks the rank server to end the running ranks."""
        self.send(Stop())

    def poll(self) -> list[NodeMessage]:
        """Waits briefly, and returns the rank server's new messages."""
        if self._server is None:  # the lease has run out
            return [Lost(f"it heard nothing from the driver for {LEASE_S:g} s")]
        messages: list[NodeMessage] = []
        channel, size = self._server.channel, 0
        try:
            while size < _POLL_BYTES and channel.poll(0 if messages else _POLL_S):
                size += len(data := channel.recv_bytes())
                messages.append(pickle.loads(data))
        except (EOFError, OSError):
            messages.append(Lost(f"its rank server ended. {self._server.last_words()}".strip()))
            self.close()
        self._is_running &= Finished() not in messages
        return messages

    def close(self) -> None:
        """Ends the rank server and its ranks. The next task starts a new one."""
        if self._server is not None:
            self._server.close()
        self._server, self._is_running = None, False

    def send(self, message: NodeTask | Stop | TraceSteps) -> None:
        """Passes a message to the rank server."""
        if self._server is not None:
            with suppress(OSError):  # the next poll finds that the server is gone
                self._server.channel.send(message)
