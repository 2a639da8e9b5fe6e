"""What a reader finds in a trainer's output, and how it reads the numbers in a line.

A reading is one thing found there: a step, a memory peak, a setting, the start of training, or the
report of a survey (a short run that inspects the device).
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any

from tuner.spec.fields import Precision

NUMBER = r"(?:[-+]?\d{1,30}(?:\.\d*)?(?:[eE][-+]?\d{1,2})?|-?(?:nan|inf)\b)"
WHOLE = r"\d{1,18}"
_STAMP = re.compile(r"(\d{4}-\d\d-\d\d)[ T](\d\d:\d\d:\d\d[.,]\d{1,6})")


@dataclass(frozen=True)
class DeviceReport:
    """What a survey found: the device's name, memory, software versions and measured rates."""

    name: str
    memory_mib: float | None
    default_precision: Precision
    software: Mapping[str, str]
    context_mib: float = 0
    rates: Mapping[str, float] = field(default_factory=dict)  # keyed by `Profile`'s fields
    has_probe: bool = False


@dataclass(frozen=True)
class Started:
    """Start-up is over, and the first step has begun."""


@dataclass(frozen=True)
class Step:
    """One training step. If a log reports only some, `step_s` is the mean since the last report."""

    number: int
    step_s: float
    loss: float | None = None
    is_applied: bool = True  # False if the optimizer skipped it
    micro_batches: int | None = None  # fewer than the layout's in a short step
    data_wait_s: float | None = None  # a part of `step_s`
    grad_norm: float | None = None
    resolution_s: float = 0  # the log has rounded `step_s` to this
    # This rank's own share, where no rank knows the whole step's. The loss is their mean.
    rank_loss: float | None = None
    rank_tokens: int | None = None


@dataclass(frozen=True)
class Peak:
    """A rank's peak device memory in MiB. A figure is None if the log does not give it."""

    alloc_mib: float | None = None
    reserved_mib: float | None = None
    context_mib: float | None = None  # outside the allocator: CUDA's context and NCCL's buffers

    def highest(self, other: "Peak") -> "Peak":
        """Returns the larger of each figure of two peaks."""
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Peak(*(max(filter(None, pair), default=None) for pair in pairs))


@dataclass(frozen=True)
class SampledPeak(Peak):
    """A peak that the node sampled, as opposed to one that the trainer printed."""


@dataclass(frozen=True)
class Fact:
    """A setting that the run really had, under the name of its table column."""

    column: str
    value: bool | int | float | str


@dataclass(frozen=True)
class JobReport:
    """A part of what the probe has measured of the job in one rank."""

    fields: Mapping[str, Any]


Reading = DeviceReport | Started | Step | Peak | Fact | JobReport


class Reader:
    """Reads one stream of lines. A line may have any prefix, and may hold several records."""

    # Each line that matters to it has one of these, so a long log's other parts can be skipped.
    cues: tuple[str, ...] = ("",)

    def read(self, line: str) -> Iterable[Reading]:
        """Returns the readings that the next line gives."""
        raise NotImplementedError

    def finish(self) -> Iterable[Reading]:
        """Returns the readings that were held back for a line that never came."""
        return ()


@cache
def _pattern(name: str) -> re.Pattern[str]:
    """Matches `name`, then : or =, then a number (group 1) and any suffix such as K (group 2)."""
    words = name.replace(" ", "[ _-]")
    return re.compile(rf"(?<![\w.]){words}['\"]?\s*[:=]\s*['\"]?({NUMBER})([KMBGT]\b)?", re.I)


def number_after(name: str, text: str) -> float | None:
    """Returns the number in `name: 1`, `name=1` or `'name': '1'`, or None if there is none.

    `name` is a regular expression in which a space also matches _ or -. A suffix, as in `1.5K`,
    scales the number.
    """
    match = _pattern(name).search(text)
    if match is None:
        return None
    thousands = {"K": 1, "M": 2, "B": 3, "G": 3, "T": 4}.get(match[2], 0)
    return float(match[1]) * 1000.0**thousands


def positive_after(name: str, text: str) -> float | None:
    """Returns the number after `name` if it is finite and above 0, and else None."""
    number = number_after(name, text)
    return number if number and 0 < number < float("inf") else None


def resolution_after(name: str, text: str) -> float:
    """Returns the place value of the last digit of the number after `name`; 0 if there is none."""
    match = _pattern(name).search(text)
    return resolution_of(match[1]) if match else 0


@lru_cache(maxsize=4096)
def resolution_of(number: str) -> float:
    """Returns the place value of a number's last digit: 0.01 for `1.20`, 1 for `120`."""
    exponent = Decimal(number).as_tuple().exponent
    return 10.0**exponent if isinstance(exponent, int) else 0


def stamp_s(text: str) -> float | None:
    """Returns the text's last time stamp with fractions of a second, in epoch seconds as UTC."""
    for day, time in reversed(_STAMP.findall(text)):
        try:
            return datetime.fromisoformat(f"{day}T{time}+00:00").timestamp()
        except ValueError:
            continue
    return None
