"""A Ray node of our own on each node of an allocation. It ends when the head does.

driver -- keeper -- srun ... | on each node: `join` -- keeper -- ray start
"""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from tuner.dispatch.addresses import address_towards
from tuner.dispatch.keeper import Kept, owner_channel
from tuner.dispatch.messages import LEASE_S
from tuner.dispatch.private_ray import NODE_ENV

_MODULE = "tuner.dispatch.ray_worker"
# How the job's own tasks were laid out. srun would apply it, and a trainer would believe it.
_TASK_VARIABLES = (
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_TASKS_PER_NODE"),
    *("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_GPUS_PER_TASK"),
)
_RANK_VARIABLES = (*_TASK_VARIABLES, "OMPI_", "PMI_", "PMIX_")


def start_workers(once_a_node: Sequence[str], head: str, device: str, cpus: int) -> Kept:
    """The token travels in the environment, where other users cannot read it."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(_TASK_VARIABLES)}
    join = [sys.executable, "-P", "-m", _MODULE, "join", head, device, str(cpus)]
    return _kept([*once_a_node, *join], env)


def _kept(command: Sequence[str], env: dict[str, str]) -> Kept:
    kept = Kept(_MODULE, env)
    kept.channel.send(list(command))
    return kept


def _run(scratch: Path) -> None:
    channel = owner_channel()  # it closes when the command has ended
    command = [word.replace("{scratch}", str(scratch)) for word in channel.recv()]
    try:
        subprocess.run(command, check=False)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")


def _join(head: str, device: str, cpus: str) -> None:
    host, _, port = head.rpartition(":")
    cores = int(os.environ.get("SLURM_CPUS_ON_NODE") or len(os.sched_getaffinity(0)))
    command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", "--block"]
    command += [f"--address={head}", f"--node-ip-address={address_towards(host)}"]
    command += [f"--num-cpus={int(cpus) or cores}", f"--object-store-memory={100 * 2**20}"]
    command += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    command += ["--temp-dir={scratch}", *(["--num-gpus=0"] if device == "cpu" else [])]
    env = {k: v for k, v in os.environ.items() if not k.startswith(_RANK_VARIABLES)}
    node = _kept(command, env | NODE_ENV | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"})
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
    if sys.argv[1] == "join":
        _join(*sys.argv[2:])
    else:
        _run(Path(sys.argv[1]))
