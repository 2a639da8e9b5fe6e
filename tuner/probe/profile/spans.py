"""Sets of moments, each as a sorted list of spans that do not overlap."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable
from typing import Any


class Spans:
    """The union of some spans of time. Each item starts with its start and its end."""

    def __init__(self, items: Iterable[Any] = ()) -> None:
        self.parts: list[tuple[float, float]] = []
        for start, end in sorted((each[0], each[1]) for each in items):
            if self.parts and start <= self.parts[-1][1]:
                self.parts[-1] = self.parts[-1][0], max(end, self.parts[-1][1])
            elif end > start:
                self.parts.append((start, end))

    @property
    def length(self) -> float:
        """The time that it covers."""
        return sum(end - start for start, end in self.parts)

    def __bool__(self) -> bool:
        return bool(self.parts)

    def __contains__(self, moment: float) -> bool:
        place = bisect_right(self.parts, (moment, math.inf))
        return place > 0 and moment < self.parts[place - 1][1]

    def __or__(self, other: Spans) -> Spans:
        return Spans(self.parts + other.parts)

    def __invert__(self) -> Spans:
        edges = [-math.inf, *(edge for part in self.parts for edge in part), math.inf]
        return Spans(zip(edges[::2], edges[1::2]))  # noqa: B905

    def __and__(self, other: Spans) -> Spans:
        return ~(~self | ~other)

    def __sub__(self, other: Spans) -> Spans:
        return ~(~self | other)
