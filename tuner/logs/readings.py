"""What a line of a log can say."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tuner.spec.fields import Precision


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
    """Where a log reports only some steps, `step_s` is the mean since the one before."""

    number: int
    step_s: float
    loss: float | None = None
    is_applied: bool = True  # False if the optimizer skipped it
    micro_batches: int | None = None  # fewer than the layout's in a short step
    data_wait_s: float | None = None  # a part of `step_s`
    grad_norm: float | None = None
    resolution_s: float = 0  # the log has rounded `step_s` to this


@dataclass(frozen=True)
class Peak:
    alloc_mib: float | None = None
    reserved_mib: float | None = None
    context_mib: float | None = None  # outside the allocator: CUDA's context and NCCL's buffers

    def highest(self, other: "Peak") -> "Peak":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Peak(*(max(filter(None, pair), default=None) for pair in pairs))


@dataclass(frozen=True)
class SampledPeak(Peak):
    """Read by the node, not printed by the trainer."""


@dataclass(frozen=True)
class Fact:
    """A setting that the run really had, named as a table's column is."""

    column: str
    value: bool | int | float | str


Reading = DeviceReport | Started | Step | Peak | Fact


class Reader:
    """Reads one stream of lines. A line may have any prefix, and may hold several records."""

    def read(self, line: str) -> Iterable[Reading]:
        raise NotImplementedError

    def finish(self) -> Iterable[Reading]:
        """What it held back, waiting for a line that never came."""
        return ()
