"""The result of one check."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Level = Literal["ok", "warning", "error", "skipped"]


@dataclass(frozen=True)
class Finding:
    """One row of `tune doctor`'s report."""

    check: str
    level: Level
    detail: str
    fix: str | None = None  # for a warning or an error
    figures: Mapping[str, float] = field(default_factory=dict)  # the numbers in `detail`
