"""Connecting to Ray: the user's running cluster, or our own, here or across an allocation.

An allocation is the nodes that a scheduler such as Slurm has given to this job. The driver is this
process. A device is a GPU or, with `--device cpu`, one of Ray's CPUs.
"""

import ipaddress
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, chdir, closing, contextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit

from tuner.command.shell import MPI_PREFIXES, without_job_step
from tuner.dispatch.node.gpus import offered_gpus
from tuner.dispatch.ray.allocation import Allocation, address_among, find_allocation
from tuner.dispatch.ray.private_ray import LOOPBACK_ENV, START_TIMEOUT_S, PrivateRay
from tuner.dispatch.ray.worker import start_workers
from tuner.errors import InputError, Notify, Passing
from tuner.spec.job import Request
from tuner.spec.profile import DeviceKind
from tuner.spec.units import counted

RESOURCE = {"cuda": "GPU", "cpu": "CPU"}
# CPU ranks may share cores, but thousands of them would only bring the machine down.
_MOST_CPU_RANKS = max(16, os.cpu_count() or 1)
_WORKER_EXIT_S = 5.0
_CHANGED_BY_A_STEP = (
    *("SLURM_JOB_N", "SLURM_NODELIST", "SLURM_NNODES", "SLURM_GPUS_PER", "SLURM_CPUS_PER"),
    *("SLURM_MEM_PER", *MPI_PREFIXES),
)


@dataclass(frozen=True)
class Cluster:
    """The Ray cluster that this process is connected to."""

    name: str | None  # None for this machine alone
    devices: tuple[int, ...]  # the number on each live node
    rank_env: Mapping[str, str]  # the driver's values of variables that our job step changes
    is_allocation: bool = False  # if so, all of its devices are paid for, used or not
    hosts: tuple[str, ...] = ()  # in the order that the scheduler would rank them
    slurm_memory_mib: int | None = None  # as in `Hardware`

    @property
    def may_grow(self) -> bool:
        """True for the user's own cluster, whose autoscaler may add nodes when they are wanted."""
        return self.name is not None and not self.is_allocation


def cluster_address(request: Request) -> str | None:
    """Returns the address of the user's Ray cluster, or None if tune is to start its own."""
    address = request.address or os.environ.get("RAY_ADDRESS")
    return None if address in (None, "", "local") else address


def allocation_of(request: Request) -> Allocation | None:
    """Returns the allocation to start Ray across, or None if it is only this machine.

    It is None too outside a scheduler's job, and if the user gave an address.
    """
    found = _scheduler_job(request)
    return None if found is None or found.is_this_machine else found


def _scheduler_job(request: Request) -> Allocation | None:
    """Returns this job's allocation, unless the user gave an address, even `local`."""
    return None if request.address or os.environ.get("RAY_ADDRESS") else find_allocation()


def live_devices(device: DeviceKind) -> dict[str, int]:
    """Returns the number of devices on each live node, by Ray's node id."""
    import ray

    alive = (node for node in ray.nodes() if node["Alive"])
    return {node["NodeID"]: int(node["Resources"].get(RESOURCE[device], 0)) for node in alive}


@contextmanager
def connect(request: Request, notify: Notify = lambda _: None) -> Iterator[Cluster]:
    """Joins the user's Ray cluster, or starts a private one here or across the allocation.

    Ray keeps its settings for the life of a process, so call this once.
    """
    address, job = cluster_address(request), _scheduler_job(request)
    allocation = job if job and not job.is_this_machine else None
    with ExitStack() as stack:
        if address:
            notify(Passing(f"Joining Ray at {address}"))
            if address != "auto":
                _check_reachable(address)
            _join(lambda: address, stack)
            devices = tuple(live_devices(request.device).values())
            yield Cluster(f"the Ray cluster at {address}", devices, {})
            return
        if allocation:
            nodes = counted(len(allocation.hosts), "node")
            notify(Passing(f"Starting Ray on the {nodes} of {allocation.name}"))
            _start_across(allocation, request, stack, notify)
        else:
            notify(Passing("Starting a private Ray on loopback"))
            cpus = min(request.gpus * (request.parallel or 1), _MOST_CPU_RANKS)
            gpus = offered_gpus(request.gpu_ids) if request.device == "cuda" else []
            head = stack.enter_context(closing(PrivateRay(cpus, gpus)))
            _join(head.address, stack)
        devices = tuple(filter(None, live_devices(request.device).values()))
        shell = without_job_step(os.environ)
        yield Cluster(
            allocation.name if allocation else None,
            devices,
            {name: value for name, value in shell.items() if name.startswith(_CHANGED_BY_A_STEP)},
            is_allocation=allocation is not None,
            hosts=job.hosts if job else (),
            slurm_memory_mib=max((s.memory_mib for s in job.shares), default=None) if job else None,
        )


def _start_across(
    allocation: Allocation, request: Request, stack: ExitStack, notify: Notify
) -> None:
    """Starts a Ray head here and a worker on each node of the allocation, and joins them.

    The head has no devices, so the driver may be on any machine that the nodes can reach.

    It raises if no worker joins in time, and only notifies if some do not. `stack` ends them all.
    """
    head = PrivateRay(0, host=address_among(allocation.addresses))
    with ExitStack() as until_up:
        until_up.callback(head.close)
        address = head.address()
        stack.callback((workers := start_workers(allocation, address, request)).close)
        stack.callback(workers.channel.poll, _WORKER_EXIT_S)  # they exit once the head is gone
        stack.push(until_up.pop_all())
    _join(lambda: address, stack)
    deadline, wanted = time.monotonic() + START_TIMEOUT_S, len(allocation.hosts)
    while (joined := len(live_devices(request.device)) - 1) < wanted:
        if workers.channel.poll(0.2) or time.monotonic() > deadline:
            problem = f"Ray started on {joined} of {wanted} nodes: {workers.last_words()}"
            if not joined:
                fix = f"\nEvery node needs {sys.executable}, with tune in it."
                raise InputError(problem + ("" if "RuntimeError: on " in problem else fix))
            notify(problem)
            return


def _check_reachable(address: str) -> None:
    """Fails fast if nothing listens at the address, which Ray would retry for minutes.

    For a loopback address it also sets Ray's loopback variables, unless the user has.
    """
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


def _join(address_of: Callable[[], str], stack: ExitStack) -> None:
    """Connects this process to Ray as a driver until `stack` closes. Keeps our SIGTERM handler.

    `address_of` may block until the head is up, so it is called only after Ray is imported.
    """
    # Or under `uv run`, Ray would package the working directory, which below is the root.
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    import ray  # here, so that it loads while a private one starts, and sees its settings

    address = address_of()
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
    stack.callback(ray.shutdown)
