"""A spec, with the devices to tune it for."""

from typing import Annotated

from pydantic import Field

from tuner.errors import InputError
from tuner.spec.fields import MAX_GPUS, Frozen, Precision
from tuner.spec.profile import FALLBACK_PROFILE, DeviceKind, Profile, profile_of, profiles
from tuner.spec.schema import Spec

USUAL_NODE = 8


def node_size(gpus: int, asked: int | None, most: int = USUAL_NODE) -> int:
    """The devices to use on each node: `asked`, or the largest divisor of `gpus` up to `most`."""
    if asked and gpus % asked:
        raise InputError(f"--gpus-per-node {asked} must divide --gpus {gpus}.")
    return asked or next(count for count in range(most, 0, -1) if gpus % count == 0)


class Request(Frozen):
    """What the user asked for."""

    spec: Spec
    gpus: Annotated[int, Field(ge=1, le=MAX_GPUS)]
    device: DeviceKind = "cuda"
    memory_mib: float | None = None
    gpus_per_node: int | None = None
    sampler: str = "guided"
    seed: int = 0
    address: str | None = None
    parallel: int | None = None  # the most trials at once; None leaves it to the cluster's size
    warm_start: tuple[str, ...] = ()  # study folders

    @property
    def gpu_ids(self) -> tuple[str, ...]:
        """The GPUs that the user's command chooses on each node. Empty for any, and on CPU."""
        return self.spec.gpu_ids if self.device == "cuda" else ()


class Hardware(Frozen):
    """What the cluster gave."""

    name: str
    memory_mib: float | None
    gpus_per_node: int
    default_precision: Precision
    python: str
    software: dict[str, str]
    profile: Profile | None = None  # as measured
    context_mib: float = 0  # taken on the device before the first tensor
    cores: int | None = None  # that the ranks of a node share
    # A node's memory in the Slurm job that ran the trials: 0 is all of it, and None no such job.
    slurm_memory_mib: int | None = None
    shell: dict[str, str] = Field(default_factory=dict)  # its variables that change speed
    has_probe: bool = False  # the probe loaded on every rank


class Job(Request):
    """A request together with the hardware that it runs on."""

    hardware: Hardware

    @classmethod
    def of(cls, request: Request, hardware: Hardware) -> "Job":
        """Joins a request with its hardware."""
        return cls(**dict(request) | {"hardware": hardware})

    @property
    def precision(self) -> Precision:
        """The precision that trials run in: the spec's, or the device's default for `auto`."""
        asked = self.spec.precision
        return self.hardware.default_precision if asked == "auto" else asked

    @property
    def profile(self) -> Profile:
        """The hardware's measured profile, or else the nearest known one."""
        hardware = self.hardware
        found: dict[str, object] = {
            "memory": hardware.memory_mib,
            "precision": hardware.default_precision,
        }
        known = profile_of(hardware.name, hardware.memory_mib)
        if known is None:
            known = profiles()[FALLBACK_PROFILE]
            found |= {"name": hardware.name, "device": hardware.name, "peak_tflops": None}
        return hardware.profile or known.model_copy(update=found)

    @property
    def nodes(self) -> int:
        """The number of nodes that one trial uses."""
        return self.gpus // self.hardware.gpus_per_node

    def usable_mib(self, context_mib: float | None = None) -> float | None:
        """The MiB that a rank's allocator can have, or None if no limit is known.

        A trial's own `context_mib` replaces the survey's, as a trial opens more process groups.
        """
        device_mib, context_mib = self.hardware.memory_mib, context_mib or self.hardware.context_mib
        limits = (self.memory_mib, device_mib and device_mib - context_mib)
        return min(filter(None, limits), default=None)
