"""A spec, with the devices to tune it for."""

from typing import Annotated, Literal

from pydantic import Field

from tuner.spec.schema import MAX_GPUS, Frozen, Precision, Spec

DeviceKind = Literal["cuda", "cpu"]


class Request(Frozen):
    """What the user asked for."""

    spec: Spec
    gpus: Annotated[int, Field(ge=1, le=MAX_GPUS)]
    device: DeviceKind = "cuda"
    memory_mib: float | None = None
    gpus_per_node: int | None = None
    sampler: str = "tpe"
    seed: int = 0
    address: str | None = None


class Hardware(Frozen):
    """What the cluster gave."""

    name: str
    memory_mib: float | None
    gpus_per_node: int
    default_precision: Precision
    python: str
    software: dict[str, str]


class Job(Request):
    hardware: Hardware

    @classmethod
    def of(cls, request: Request, hardware: Hardware) -> "Job":
        return cls(**dict(request) | {"hardware": hardware})

    @property
    def precision(self) -> Precision:
        asked = self.spec.precision
        return self.hardware.default_precision if asked == "auto" else asked

    @property
    def nodes(self) -> int:
        return self.gpus // self.hardware.gpus_per_node
