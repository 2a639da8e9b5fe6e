"""The actor that holds one node's devices and relays between the driver and the rank server.

The driver is the `tune` process that runs the study, and the rank server is the process that forks
this node's ranks. A gang is the set of devices that runs a trial, with one agent on each node. A
running task is on a lease: if the driver does not poll for `LEASE_S`, the agent ends its ranks.
"""

import hashlib
import os
import socket
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import ray

import tuner
from tuner.command.shell import speed_variables, without_job_step
from tuner.dispatch.node.gpus import Occupant, first_occupant, in_order, visible_gpus
from tuner.dispatch.node.keeper import RANK_SERVER, SupervisedProcess
from tuner.dispatch.node.messages import (
    LEASE_S,
    Finished,
    Lost,
    NodeMessage,
    NodeTask,
    Output,
    Stop,
)
from tuner.dispatch.ray.allocation import node_cores
from tuner.dispatch.ray.private_ray import SHELL_PID

# Limits on one poll's answer, so that reading a flood never keeps the driver past the lease.
_POLL_BYTES = 2**18
_POLL_MESSAGES = 64
_RELEASE_S = 3.0  # a killed process's GPU memory can take a moment to come back
_SLOW_RELEASE_S = 10.0  # for memory that no live process owns; shorter than the lease
_SET_BY_RAY = ("RAY_", "SPT_NOENV", "PYTHONBREAKPOINT")


@dataclass(frozen=True)
class Node:
    """A node of a gang, as its agent describes it."""

    id: str  # Ray's node id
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


class Agent:
    """The Ray actor that holds one node's devices for a gang and owns its rank server.

    `restore_env` are variables to set for the ranks over this node's own. `chosen_gpus` are those
    that the user's command asks for, if any, and give the order of the local ranks.
    """

    def __init__(self, restore_env: Mapping[str, str], chosen_gpus: Sequence[str]) -> None:
        # The environment at process start: Ray has since changed thread counts, GPUs and more.
        shell = psutil.Process(int(os.environ.get(SHELL_PID, os.getpid()))).environ()
        self._place = shell.get("OMPI_COMM_WORLD_RANK")
        # Ranks have no use for Ray, and must not see its token.
        self._env = {
            k: v for k, v in without_job_step(shell).items() if not k.startswith(_SET_BY_RAY)
        } | dict(restore_env)
        listed = chosen_gpus or shell.get("CUDA_VISIBLE_DEVICES", "").replace(" ", "").split(",")
        self._gpu_names = in_order(ray.get_gpu_ids(), listed)
        self._env["CUDA_VISIBLE_DEVICES"] = ",".join(self._gpu_names)
        self._env["PYTHONUNBUFFERED"] = "1"  # a killed rank's last lines are the ones that matter
        self._gpus = visible_gpus(self._env["CUDA_VISIBLE_DEVICES"])
        self._server: SupervisedProcess | None = None
        self._server_env: Mapping[str, str] = {}
        self._heard_at: float | None = None  # None while no task runs
        self._lock = threading.RLock()
        threading.Thread(target=self._enforce_lease, daemon=True).start()

    def describe(self) -> Node:
        """Returns this node's identity, installation and devices."""
        return Node(
            id=ray.get_runtime_context().get_node_id(),
            host=os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
            address=ray.util.get_node_ip_address(),
            python=sys.executable,
            installation=installation(),
            place=int(self._place) if self._place else None,
            gpus=tuple(self._gpu_names),
            cores=node_cores(),
            shell=tuple(speed_variables(self._env).items()),
        )

    def occupant(self, most_mib: float) -> Occupant | None:
        """Returns what uses over `most_mib` MiB on one of this agent's GPUs, or None.

        It first waits a few seconds for that memory to be freed.
        """
        began = time.monotonic()
        while found := first_occupant(self._gpus, most_mib):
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
        """Sends a task to the rank server, starting one if needed, and begins the lease."""
        with self._lock:
            # Libraries read their variables as they load, so another environment is a new server.
            env = {**task.launch.defaults, **self._env, **task.launch.env}
            if self._server is None or self._server_env != env:
                self.close()
                self._server_env = env
                self._server = SupervisedProcess(RANK_SERVER, env)
            self._heard_at = time.monotonic()
            self._send(task)

    def stop(self) -> None:
        """Asks the rank server to end the running ranks."""
        with self._lock:
            self._send(Stop())

    def poll(self, wait_s: float) -> list[NodeMessage]:
        """Renews the lease and returns the rank server's messages, waiting up to `wait_s`."""
        with self._lock:
            if self._server is None:
                return [Lost(f"it heard nothing from the driver for {LEASE_S:g} s")]
            self._heard_at = time.monotonic()
            messages: list[NodeMessage] = []
            channel = self._server.channel
            try:
                while len(messages) < _POLL_MESSAGES and channel.poll(0 if messages else wait_s):
                    messages.append(channel.recv())
                    size = sum(len(each.data) for each in messages if isinstance(each, Output))
                    if size >= _POLL_BYTES:
                        break
            except (EOFError, OSError):
                messages.append(Lost(f"its rank server ended. {self._server.last_words()}".strip()))
                self.close()
            if Finished() in messages:
                self._heard_at = None
            return messages

    def close(self) -> None:
        """Ends the rank server and its ranks."""
        with self._lock:
            if self._server is not None:
                self._server.close()
            self._server = self._heard_at = None

    def _send(self, message: NodeTask | Stop) -> None:
        if self._server is not None:
            with suppress(OSError):  # the next poll finds that the server is gone
                self._server.channel.send(message)

    def _enforce_lease(self) -> None:
        """Ends the ranks whenever the driver has not polled for `LEASE_S` seconds."""
        while True:
            time.sleep(1)
            with self._lock:
                if self._heard_at is not None and time.monotonic() - self._heard_at > LEASE_S:
                    self.close()
