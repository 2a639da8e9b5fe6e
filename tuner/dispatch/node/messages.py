"""What passes between the driver, a node's agent and its rank server."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tuner.trainers.launch import Launch

# A node that hears nothing from the driver for this long ends its ranks, and the other way round.
LEASE_S = 15.0


@dataclass(frozen=True)
class NodeTask:
    """One node's part of a gang."""

    launch: Launch
    node_rank: int
    ranks_per_node: int
    world_size: int
    master_address: str
    master_port: int
    working_folder: str  # for a launch that names none; used if the node has it
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Stop:
    pass


@dataclass(frozen=True)
class Output:
    rank: int
    data: bytes


@dataclass(frozen=True)
class Sampled:
    """The most memory that a rank of the node has been seen to use."""

    peak_mib: float


@dataclass(frozen=True)
class Exited:
    """Only for a rank that ended by itself."""

    rank: int
    status: int  # a signal is its negative


@dataclass(frozen=True)
class Finished:
    """No process of the task is left on the node, and all of its output has been sent."""


@dataclass(frozen=True)
class Lost:
    """The node can no longer run or report the task."""

    reason: str
    rank: int = 0  # one that was there


@dataclass(frozen=True)
class OldLock:
    """A compile lock that is older than any build."""

    rank: int
    path: str


NodeMessage = Output | Sampled | OldLock | Exited | Finished | Lost
