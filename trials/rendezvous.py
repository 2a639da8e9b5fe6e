"""Joining the other ranks, from the variables that torchrun sets."""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import psutil
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore

from trials.config import ConfigError


@dataclass(frozen=True)
class Place:
    rank: int
    local_rank: int
    world_size: int
    ranks_per_node: int

    @classmethod
    def from_environment(cls) -> "Place":
        defaults = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "LOCAL_WORLD_SIZE": 1}
        return cls(*(int(os.environ.get(name, default)) for name, default in defaults.items()))


def join(place: Place, backend: str, timeout: timedelta, local_store: Path | None) -> None:
    if "MASTER_ADDR" not in os.environ or "MASTER_PORT" not in os.environ:
        raise ConfigError(
            "MASTER_ADDR and MASTER_PORT are not set. Start the trainer with torchrun: "
            "torchrun --standalone --nproc-per-node N -m trials ..."
        )
    # gloo otherwise offers the address of the host's name, and hangs if that is loopback.
    if interface := _interface_towards(os.environ["MASTER_ADDR"]):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    store = None
    if local_store and place.ranks_per_node == place.world_size:
        # torch's default store listens on every interface and asks DNS for each peer's name.
        store = FileStore(str(local_store), place.world_size)
        store.set_timeout(timeout)
    dist.init_process_group(
        backend, store=store, rank=place.rank, world_size=place.world_size, timeout=timeout
    )


def _interface_towards(host: str) -> str | None:
    family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # picks a route and sends nothing
        own = probe.getsockname()[0]
    for interface, addresses in psutil.net_if_addrs().items():
        if any(known.address == own for known in addresses):
            return interface
    return None
