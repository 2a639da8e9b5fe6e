"""The nodes that a scheduler has given to this job, and the address by which they reach us."""

import ipaddress
import os
import re
import socket
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tuner.command.shell import NODE_VARIABLES, is_among
from tuner.errors import InputError
from tuner.spec.units import gpus_in, parse_duration_s

END_VARIABLE = "TUNE_END_TIME"


@dataclass(frozen=True)
class NodeShare:
    """The GPUs and memory that a Slurm job holds on each node of a group of nodes."""

    hosts: tuple[str, ...]
    gpus: int
    memory_mib: int  # 0 where Slurm does not count memory


@dataclass(frozen=True)
class Allocation:
    """The nodes of a Slurm, PBS or SGE job, and how to start a command on them."""

    name: str
    hosts: tuple[str, ...]  # in the scheduler's order
    addresses: tuple[str, ...]  # or names, where the scheduler gives none
    # Between them, these commands start their arguments once on every node, with no ssh.
    starters: tuple[tuple[str, ...], ...]
    is_this_machine: bool
    shares: tuple[NodeShare, ...] = ()


def find_allocation() -> Allocation | None:
    """Returns the allocation of the scheduler's job that this process is in, if any."""
    env = os.environ
    if (job := env.get("SLURM_JOB_ID")) and (listed := env.get("SLURM_JOB_NODELIST")):
        return _slurm_allocation(job, listed)
    for variable in ("PBS_NODEFILE", "SGE_JOB_HOSTLIST", "PE_HOSTFILE"):
        if env.get(variable):
            lines = Path(env[variable]).read_text().splitlines()
            hosts = tuple(dict.fromkeys(line.split()[0] for line in lines if line.strip()))
            mpirun = ["mpirun", "-np", str(len(hosts)), "--host", ",".join(hosts)]
            mpirun += ["--map-by", "ppr:1:node", "--bind-to", "none"]
            passed = (n for n in env if n.isidentifier() and not is_among(n, NODE_VARIABLES))
            mpirun += [word for name in {*passed, "RAY_AUTH_TOKEN"} for word in ("-x", name)]
            return Allocation("this job", hosts, hosts, (tuple(mpirun),), len(hosts) == 1)
    return None


def _slurm_allocation(job: str, listed: str) -> Allocation:
    """Builds the allocation of the Slurm job with this id. `listed` is a list like `n[1-4]`."""
    hosts = addresses = _hostnames(listed)
    with suppress(InputError):  # under PrivateData=nodes only the names are public
        addresses = tuple(re.findall(r"NodeAddr=(\S+)", _slurm("scontrol", "show", "node", listed)))
    shares = _shares(job) or (NodeShare(hosts, int(os.environ.get("SLURM_GPUS_ON_NODE", 0)), 0),)
    is_here = len(hosts) == 1 and "SLURMD_NODENAME" in os.environ
    return Allocation(
        f"Slurm job {job}", hosts, addresses or hosts, _srun_commands(shares), is_here, shares
    )


def _shares(job: str) -> tuple[NodeShare, ...]:
    """Asks scontrol what the job holds on each node. The result is empty if that fails."""
    with suppress(InputError):
        details = _slurm("scontrol", "--details", "show", "job", job)
        # The id of an array's last task is also the array's, and lists every task.
        own = next((x for x in details.split("\n\n") if x.startswith(f"JobId={job} ")), "")
        lines = re.findall(r"\bNodes=(\S+) CPU_IDs=\S+ Mem=(\d+) GRES(?:_IDX)?=(\S*)", own)
        return tuple(NodeShare(_hostnames(at), gpus_in(gres), int(mib)) for at, mib, gres in lines)
    return ()


def _hostnames(listed: str) -> tuple[str, ...]:
    """Expands a Slurm node list, such as `n[1-4]`, into host names."""
    return tuple(_slurm("scontrol", "show", "hostnames", listed).split())


def _srun_commands(shares: Sequence[NodeShare]) -> tuple[tuple[str, ...], ...]:
    """Returns the srun commands that together start one task on every node.

    Each names its GPUs, because a job step otherwise gets a single task's, or none at all.
    """
    gpus = {host: share.gpus for share in shares for host in share.hosts}
    if len(set(gpus.values())) == 1:
        each = shares[0].gpus
        return (_srun(len(gpus), *([f"--gres=gpu:{each}"] if each else [])),)
    # One step over nodes that hold different counts is not given all of them.
    return tuple(
        _srun(1, f"--nodelist={host}", f"--gpus={count}" if count else "--gres=none")
        for host, count in gpus.items()
    )


def _srun(nodes: int, *options: str) -> tuple[str, ...]:
    """Returns the srun words that start the command after them once on each of `nodes` nodes."""
    return (
        *("srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", *options),
        *("--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL"),
        *("--kill-on-bad-exit=0", "--no-kill", "--wait=0"),  # one node's exit must not end the rest
    )


def allocation_end() -> float | None:
    """Returns when the scheduler will end this job, in seconds since the epoch, if known."""
    for variable in (END_VARIABLE, "SLURM_JOB_END_TIME"):
        if text := os.environ.get(variable):
            if not text.isdecimal():
                raise InputError(f"{variable} is {text!r}. Give seconds since 1970, or unset it.")
            return float(text)
    if job := os.environ.get("SLURM_JOB_ID"):
        with suppress(InputError, ValueError):  # as for UNLIMITED
            left = _slurm("squeue", "--noheader", "--format=%L", f"--jobs={job}").strip()
            return time.time() + parse_duration_s(f"0:{left:0>5}" if left.count(":") == 1 else left)
    return None


def _slurm(*command: str) -> str:
    """Runs a Slurm command and returns its output. Raises `InputError` if it fails."""
    try:
        return subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=60
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        reason = str(getattr(error, "stderr", None) or error).strip()
        raise InputError(
            f"this is a Slurm job, but {command[0]} failed: {reason}. Fix that, or give "
            "--address local to use this machine alone."
        ) from None


def address_towards(host: str) -> str:
    """Returns this machine's IPv4 address on the route to `host`."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # picks a route and sends nothing
        return str(probe.getsockname()[0])


def address_among(hosts: Sequence[str]) -> str:
    """Returns an IPv4 address of this machine by which `hosts` can reach it.

    A host's own name often resolves to loopback, so this takes the first route that does not use
    loopback, or else any other interface.
    """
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
