"""Which of this machine's addresses other nodes can reach."""

import ipaddress
import socket
from collections.abc import Sequence
from contextlib import suppress

import psutil

from tuner.errors import InputError


def address_towards(host: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # picks a route and sends nothing
        return str(probe.getsockname()[0])


def address_among(hosts: Sequence[str]) -> str:
    """A host's own name often means loopback, so the first that does not is taken."""
    for host in hosts:
        with suppress(OSError):
            if not ipaddress.ip_address(own := address_towards(host)).is_loopback:
                return own
    for known in (each for addresses in psutil.net_if_addrs().values() for each in addresses):
        if known.family == socket.AF_INET and not ipaddress.ip_address(known.address).is_loopback:
            return known.address
    raise InputError(
        f"this machine has no IPv4 address that leads to {hosts[-1]}. "
        "Start Ray yourself and give --address."
    )
