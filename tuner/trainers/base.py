"""The trainer seam."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from tuner.records import Phase
from tuner.space.layout import Layout
from tuner.spec.fields import Precision
from tuner.spec.job import Job, Request
from tuner.trainers.launch import Launch


@dataclass(frozen=True)
class DeviceReport:
    name: str
    memory_mib: float | None
    default_precision: Precision
    software: Mapping[str, str]
    context_mib: float = 0
    rates: Mapping[str, float] = field(default_factory=dict)  # by the fields of `Profile`


@dataclass(frozen=True)
class Started:
    """Start-up is over, and the first step has begun."""


@dataclass(frozen=True)
class Step:
    number: int
    step_s: float
    loss: float | None
    is_timed: bool  # False for warm-up and skipped steps
    micro_batches: int | None = None  # fewer than the layout's in a short step
    # The worst rank's peaks so far.
    mem_alloc_mib: float | None = None
    mem_reserved_mib: float | None = None


Reading = DeviceReport | Started | Step
Purpose = Literal[Phase, "export"]


class Trainer(Protocol):
    def probe(self, request: Request) -> Launch:
        """Makes each rank print what `read` takes for a `DeviceReport`."""

    def launch(self, job: Job, layout: Layout, purpose: Purpose) -> Launch:
        """Purposes differ only in how long they train, and in whether they may start warm."""

    def read(self, line: str) -> Reading | None:
        """What one line of a rank's output says, if anything. Never raises."""
