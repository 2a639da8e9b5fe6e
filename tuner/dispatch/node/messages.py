"""What passes between the driver, a node's agent and its rank server.

The driver is the `tune` process that runs the study. On each node an agent relays its
messages to the rank server, the process that forks the node's ranks. A launch is what each rank
runs: a command, an environment and files.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tuner.command.launch import Launch
from tuner.logs.reports import Report

# A node that hears nothing from the driver for this long ends its ranks, and the other way round.
LEASE_S = 15.0


@dataclass(frozen=True)
class NodeTask:
    """Asks a node to run its share of a launch's ranks."""

    launch: Launch
    first_rank: int
    ranks_per_node: int
    world_size: int
    master_address: str
    master_port: int
    working_folder: str  # used if the launch names no directory and the node has this one
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    # Launches that each run alone, one a device, in place of `launch`. That then gives only the
    # environment and the preload that they share.
    solos: tuple[Launch, ...] | None = None


@dataclass(frozen=True)
class Stop:
    """Asks a node to end the ranks of its task."""


@dataclass(frozen=True)
class TraceSteps:
    """Asks the probe in each rank to trace its next steps."""


@dataclass(frozen=True)
class Output:
    """A chunk of a rank's stdout and stderr, with secrets redacted."""

    rank: int
    data: bytes


@dataclass(frozen=True)
class Reported:
    """A record from the probe in a rank."""

    rank: int
    report: Report


@dataclass(frozen=True)
class Sampled:
    """The most memory that a rank of the node has been seen to use."""

    peak_mib: float


@dataclass(frozen=True)
class Exited:
    """A rank ended by itself. This is not sent for a rank that was stopped."""

    rank: int
    status: int  # -N for signal N


@dataclass(frozen=True)
class Held:
    """How the node held the task's ranks, and the first few files that only they could see."""

    kind: str
    written: tuple[str, ...] = ()


@dataclass(frozen=True)
class Finished:
    """No process of the task is left on the node, and all of its output has been sent."""


@dataclass(frozen=True)
class Lost:
    """The node can no longer run or report the task."""

    reason: str
    rank: int = 0  # a rank of that node


@dataclass(frozen=True)
class OldLock:
    """The node has a stale lock of torch's extension compiler, which its ranks may wait for."""

    rank: int
    path: str


NodeMessage = Output | Reported | Sampled | OldLock | Held | Exited | Finished | Lost
