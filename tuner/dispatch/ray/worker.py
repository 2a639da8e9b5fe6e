"""A Ray node of our own on each node of an allocation. It ends when the head does.

An allocation is the nodes of a scheduler's job. A keeper is a process that kills all below it when
its owner dies. The chain of processes is:

driver -- keeper -- srun ... | on each node: this module -- keeper -- ray start
"""

import os
import socket
import sys
import time

from tuner.command.shell import SRUN_LAYOUT_VARIABLES, is_among
from tuner.dispatch.node.agent import node_cores
from tuner.dispatch.node.gpus import offered_gpus
from tuner.dispatch.node.keeper import SupervisedProcess
from tuner.dispatch.node.messages import LEASE_S
from tuner.dispatch.ray.allocation import Allocation, address_towards
from tuner.dispatch.ray.private_ray import node_env
from tuner.errors import InputError
from tuner.spec.job import Request


def start_workers(allocation: Allocation, head: str, request: Request) -> SupervisedProcess:
    """Starts a Ray worker on every node of the allocation, which joins the `head` address.

    Ray's token travels in the environment, where other users cannot read it.
    """
    env = {k: v for k, v in os.environ.items() if not is_among(k, SRUN_LAYOUT_VARIABLES)}
    cpus = (request.device == "cpu" and request.gpus_per_node) or 0
    join = [sys.executable, "-P", "-m", __name__, head, request.device, str(cpus)]
    commands = [[*each, *join, *request.gpu_ids] for each in allocation.starters]
    return SupervisedProcess(commands, env)


def _join(head: str, device: str, cpus: str, *chosen: str) -> None:
    """Runs `ray start` on this node until the head refuses connections or stops answering.

    The arguments are words of a command line. `head` is HOST:PORT, `cpus` is "0" for all of the
    node's cores, and `chosen` are the GPUs that the user's command asks for, if any.
    """
    try:
        gpus = offered_gpus(chosen) if device == "cuda" else []
    except InputError as error:
        sys.exit(f"RuntimeError: on {socket.gethostname()}: {error}")
    host, _, port = head.rpartition(":")
    cores = node_cores()
    command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block"]
    command += [f"--address={head}", f"--node-ip-address={address_towards(host)}"]
    command += [f"--num-cpus={int(cpus) or cores}", f"--object-store-memory={100 * 2**20}"]
    command += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    command += ["--temp-dir={scratch}", f"--num-gpus={len(gpus)}"]
    env = {**os.environ, **node_env(gpus), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    node = SupervisedProcess([command], env)
    try:
        heard_at = time.monotonic()
        while time.monotonic() - heard_at < 2 * LEASE_S:
            if node.channel.poll(1):
                sys.exit(f"RuntimeError: Ray ended on {socket.gethostname()}: {node.last_words()}")
            try:
                socket.create_connection((host, int(port)), timeout=3).close()
                heard_at = time.monotonic()
            except ConnectionRefusedError:
                return
            except OSError:
                continue
    finally:
        node.close()


if __name__ == "__main__":
    _join(*sys.argv[1:])
