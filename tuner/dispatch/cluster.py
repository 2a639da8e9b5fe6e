"""Connecting to Ray: the user's running cluster, or a private one."""

import ipaddress
import logging
import os
import signal
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from tuner.dispatch.private_ray import LOOPBACK_ENV, PrivateRay
from tuner.errors import InputError
from tuner.spec.job import Request

RESOURCE = {"cuda": "GPU", "cpu": "CPU"}
# CPU ranks may share cores, but thousands of them would only bring the machine down.
_CPU_RANKS = max(16, os.cpu_count() or 1)


@dataclass(frozen=True)
class Cluster:
    address: str | None  # None for the private one
    devices: tuple[int, ...]  # on each live node
    rank_env: Mapping[str, str]  # what ranks get back from the private Ray's own environment


def cluster_address(request: Request) -> str | None:
    address = request.address or os.environ.get("RAY_ADDRESS")
    return None if address in (None, "", "local") else address


@contextmanager
def connect(request: Request) -> Iterator[Cluster]:
    """Ray keeps its settings for the life of a process, so call this once."""
    address = cluster_address(request)
    with ExitStack() as stack:
        private = None
        if address is None:
            private = PrivateRay(request.device, cpus=min(request.gpus, _CPU_RANKS))
            stack.callback(private.close)
        elif address != "auto":
            _knock(address)
        import ray  # here, so that it loads while the private one starts, and sees its settings

        _join(private.address() if private else str(address))
        stack.callback(ray.shutdown)
        resource = RESOURCE[request.device]
        yield Cluster(
            address,
            tuple(int(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"]),
            {"HOME": str(Path.home())} if private else {},
        )


def _knock(address: str) -> None:
    """Ray would retry a wrong address for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if "://" in address or not parts.hostname or not parts.port:
            raise ValueError("it is not of the form HOST:PORT")
        with socket.create_connection((parts.hostname, parts.port), timeout=5) as connection:
            if ipaddress.ip_address(connection.getpeername()[0]).is_loopback:
                os.environ.update(LOOPBACK_ENV | dict(os.environ))
    except (OSError, ValueError) as error:
        raise InputError(
            f"no Ray cluster answers at {address} ({error}). Give the head node's HOST:PORT in "
            "--address or RAY_ADDRESS, or --address local to use this machine alone."
        ) from None


def _join(address: str) -> None:
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        # Ray puts the working directory on its workers' path, where a ./tuner.py would win.
        with chdir("/"):
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise InputError(
            f"cannot join the Ray cluster at {address}: {error}\nRun tune on one of the cluster's "
            "nodes, with the cluster's Ray and Python versions and its RAY_AUTH_TOKEN."
        ) from None
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)
