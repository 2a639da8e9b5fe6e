"""What a trial did. These values are stored, so a field is never renamed or removed."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from tuner.space.layout import Layout

State = Literal["complete", "pruned", "failed", "running"]
Phase = Literal["search", "confirm"]
Source = Literal["measured", "extrapolated", "imported"]

_LEAST_ERROR = 0.005  # the steps of one run agree better than two runs do
_LONE_STEP_ERROR = 0.01
_TRIES = 2


class Outcome(StrEnum):
    OK = "ok"
    OOM_DEVICE = "oom_device"
    OOM_HOST = "oom_host"
    INVALID_CONFIG = "invalid_config"
    HANG_TIMEOUT = "hang_timeout"
    INFRA = "infra"
    NUMERIC = "numeric"
    USER_ERROR = "user_error"
    UNKNOWN = "unknown"
    INTERRUPTED = "interrupted"

    @property
    def state(self) -> State:
        if self is Outcome.OK:
            return "complete"
        return "pruned" if self in (Outcome.OOM_DEVICE, Outcome.OOM_HOST) else "failed"


def rate(per_s: float) -> str:
    return f"{per_s:,.0f}" if per_s >= 999.5 else f"{per_s:.4g}"


def standard_error(times: Sequence[float]) -> float:
    """Of their mean, as a share of it."""
    if len(times) < 2:
        return _LONE_STEP_ERROR
    return max(_LEAST_ERROR, statistics.stdev(map(math.log, times)) / math.sqrt(len(times)))


@dataclass(frozen=True)
class Measurement:
    steps_s: tuple[float, ...]  # applied steps after the warm-up, at the full batch
    tokens_per_step: int
    loss: float | None = None
    mem_alloc_mib: float | None = None
    mem_reserved_mib: float | None = None
    source: Source = "measured"
    unit: Literal["tokens", "samples"] = "tokens"  # samples, for images or an unknown length
    data_wait_s: float | None = None  # of a step, where the trainer reports it
    context_mib: float | None = None  # on the device, outside the allocator

    @property
    def step_s(self) -> float:
        return statistics.median(self.steps_s)

    @property
    def tokens_per_s(self) -> float:
        return self.tokens_per_step / self.step_s

    @property
    def peak_mib(self) -> float | None:
        return self.mem_alloc_mib or self.mem_reserved_mib

    @property
    def error(self) -> float:
        return standard_error(self.steps_s)

    def __str__(self) -> str:
        text = f"{self.step_s:#.4g} s a step, {rate(self.tokens_per_s)} {self.unit}/s"
        if self.source != "measured":
            text += f" ({self.source})"
        if self.peak_mib is not None:
            text += f", {self.peak_mib:,.1f} MiB at the peak"
        if self.data_wait_s is not None:
            text += f", {self.data_wait_s / self.step_s:.0%} waiting for data"
        return text


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    measurement: Measurement | None = None  # exactly when the outcome is ok
    cause: str | None = None
    log: str | None = None  # the file in the trial's folder that shows the cause
    wall_s: float | None = None
    hosts: tuple[str, ...] = ()
    is_suspected: bool = False  # out of memory, but no allocator has said so
    software: tuple[tuple[str, str], ...] = ()  # each package with its version
    blamed: str | None = None  # the host at fault, where a node may be the cause


INTERRUPTED = Result(Outcome.INTERRUPTED, cause="the search was stopped during this trial")


@dataclass(frozen=True)
class Trial:
    number: int
    layout: Layout
    result: Result | None  # None while it runs
    phase: Phase = "search"

    @property
    def outcome(self) -> Outcome | None:
        return self.result.outcome if self.result else None

    @property
    def state(self) -> State:
        return self.result.outcome.state if self.result else "running"

    @property
    def measurement(self) -> Measurement | None:
        return self.result.measurement if self.result else None

    @property
    def is_void(self) -> bool:
        """It says nothing about the layout, and costs none of the budget."""
        return self.outcome in (Outcome.INTERRUPTED, Outcome.USER_ERROR)


def deserves_another_try(trials: Sequence[Trial]) -> bool:
    """Of one layout: whether all its trials ended without a verdict on it."""
    results = [trial.result for trial in trials if not trial.is_void]
    is_open = all(each and (each.outcome is Outcome.INFRA or each.is_suspected) for each in results)
    return is_open and len(results) < _TRIES
