"""The trainer seam."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

from tuner.space.layout import Layout
from tuner.spec.job import Job, Request
from tuner.spec.schema import Precision
from tuner.trainers.launch import Launch


@dataclass(frozen=True)
class DeviceReport:
    name: str
    memory_mib: float | None
    default_precision: Precision
    software: Mapping[str, str]


@dataclass(frozen=True)
class Started:
    """Start-up is over, and the first step has begun."""


@dataclass(frozen=True)
class Step:
    number: int
    step_s: float
    loss: float | None
    is_timed: bool  # False for warm-up and skipped steps


@dataclass(frozen=True)
class PeakMemory:
    alloc_mib: float
    reserved_mib: float


Reading = DeviceReport | Started | Step | PeakMemory
Purpose = Literal["trial", "export"]


class Trainer(Protocol):
    def probe(self, request: Request) -> Launch:
        """Makes each rank print what `read` takes for a `DeviceReport`."""

    def launch(self, job: Job, layout: Layout, purpose: Purpose) -> Launch:
        """A trial and an export differ only in how long they train."""

    def read(self, line: str) -> Reading | None:
        """What one line of a rank's output says, if anything. Never raises."""
