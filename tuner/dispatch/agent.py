"""The actor that holds one node's devices and relays between the driver and the rank server."""

import hashlib
import os
import socket
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import ray

import tuner
from tuner.dispatch.gpus import occupant, visible_gpus
from tuner.dispatch.keeper import Kept
from tuner.dispatch.messages import LEASE_S, Finished, Lost, News, NodeTask, Output, Stop

_BYTES_A_POLL = 2**18  # so that reading a flood never keeps the driver past the lease
_NEWS_A_POLL = 64
_RELEASE_S = 3.0  # a killed process's GPU memory can take a moment to come back


@dataclass(frozen=True)
class Node:
    id: str  # Ray's
    host: str
    address: str
    python: str
    installation: str


def installation() -> str:
    """Tells two builds apart, also when they share a version number."""
    files = sorted(Path(tuner.__file__).parent.rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    return f"{tuner.__version__}+{digest[:12]}"


class Agent:
    def __init__(self, restore_env: Mapping[str, str]) -> None:
        # Ranks have no use for Ray, and must not see its token.
        self._env = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
        self._env |= restore_env
        self._env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, ray.get_gpu_ids()))
        self._env["PYTHONUNBUFFERED"] = "1"  # a killed rank's last lines are the ones that matter
        self._gpus = visible_gpus(self._env["CUDA_VISIBLE_DEVICES"])
        self._server: Kept | None = None
        self._server_env: Mapping[str, str] = {}
        self._heard_at: float | None = None  # None while no task runs
        self._lock = threading.RLock()
        threading.Thread(target=self._enforce_lease, daemon=True).start()

    def describe(self) -> Node:
        address = ray.util.get_node_ip_address()
        host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        node_id = ray.get_runtime_context().get_node_id()
        return Node(node_id, host, address, sys.executable, installation())

    def occupant(self, most_mib: float) -> str | None:
        """What holds one of this agent's GPUs, if anything does."""
        deadline = time.monotonic() + _RELEASE_S
        while (found := occupant(self._gpus, most_mib)) and time.monotonic() < deadline:
            time.sleep(0.2)
        return found

    def free_port(self) -> int:
        with socket.socket() as probe:
            probe.bind(("", 0))
            return int(probe.getsockname()[1])

    def start(self, task: NodeTask) -> None:
        with self._lock:
            # Libraries read their variables as they load, so another environment is a new server.
            if self._server is None or self._server_env != task.launch.env:
                self.close()
                self._server_env = task.launch.env
                self._server = Kept("tuner.dispatch.rank_server", self._env | dict(task.launch.env))
            self._heard_at = time.monotonic()
            self._send(task)

    def stop(self) -> None:
        with self._lock:
            self._send(Stop())

    def poll(self, wait_s: float) -> list[News]:
        """Also renews the lease."""
        with self._lock:
            if self._server is None:
                return [Lost(f"it heard nothing from the driver for {LEASE_S:g} s")]
            self._heard_at = time.monotonic()
            news: list[News] = []
            try:
                while len(news) < _NEWS_A_POLL and self._server.channel.poll(0 if news else wait_s):
                    news.append(self._server.channel.recv())
                    if sum(len(n.data) for n in news if isinstance(n, Output)) >= _BYTES_A_POLL:
                        break
            except (EOFError, OSError):
                news.append(Lost(f"its rank server ended. {self._server.last_words()}".strip()))
                self.close()
            if Finished() in news:
                self._heard_at = None
            return news

    def close(self) -> None:
        with self._lock:
            if self._server is not None:
                self._server.close()
            self._server = self._heard_at = None

    def _send(self, message: NodeTask | Stop) -> None:
        try:
            if self._server is not None:
                self._server.channel.send(message)
        except OSError:
            pass  # the next poll finds that the server is gone

    def _enforce_lease(self) -> None:
        while True:
            time.sleep(1)
            with self._lock:
                if self._heard_at is not None and time.monotonic() - self._heard_at > LEASE_S:
                    self.close()
