"""The first side against each of the others, case by case.

A side is one of the things compared: a study, a table, or a build (a software variant, such as
`nightly`). A case is one model and layout. A cell is one side's result in one case.
"""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from tuner.results.sides import Cell, ComparedCase

_ERRORS = 2  # standard errors, for about 95%
_LEAST_OUTLIER = math.log(1.05)
_SPREADS = 3 * 1.4826  # three standard deviations, from a median absolute deviation
_CASES_FOR_A_NORM = 4


@dataclass(frozen=True)
class Ratio:
    """The first side's speed over another side's, in one case."""

    case: str
    against: str
    first: Cell
    other: Cell
    value: float  # the first side's speed over the other's

    @property
    def margin(self) -> float | None:
        """The relative half-width of its 95% interval, or None if no run shows its noise."""
        errors = [cell.error for cell in (self.first, self.other) if cell.error]
        return math.expm1(_ERRORS * math.hypot(*errors)) if errors else None

    @property
    def is_within_noise(self) -> bool:
        """True if the ratio differs from 1 by less than its margin."""
        return abs(math.log(self.value)) < math.log1p(self.margin or 0)


@dataclass(frozen=True)
class Outlier:
    """A speed or a memory peak that is far from what the other sides and cases suggest."""

    case: str
    side: str
    figure: Literal["speed", "memory"]
    value: float  # samples a second, else steps a second; or MiB
    deviation: float  # from what the other sides and cases suggest, as a share
    mark: Literal["high", "low"]  # the direction of the deviation


@dataclass(frozen=True)
class Comparison:
    """Several sides, such as builds or studies, compared on the same cases."""

    sides: Sequence[str]
    cases: Sequence[ComparedCase]

    @property
    def ratios(self) -> list[Ratio]:
        """The first side's speed over each other side's, in every case where both have one."""
        found = []
        for case in self.cases:
            first = case.cells.get(self.sides[0])
            for side in self.sides[1:]:
                other = case.cells.get(side)
                if first and other and len(speeds := _speeds([first, other])) == 2:
                    found.append(Ratio(case.name, side, first, other, speeds[0] / speeds[1]))
        return found

    @property
    def outliers(self) -> list[Outlier]:
        """The unusual speeds, and then the unusual memory peaks."""
        return [*self._unusual("speed", _speeds), *self._unusual("memory", _peaks)]

    def only_in(self, side: str) -> list[str]:
        """The names of the cases that only this side has."""
        return [case.name for case in self.cases if list(case.cells) == [side]]

    def below(self, least: float) -> list[str]:
        """Describes each case where the first side's speed ratio is under `least`, such as 0.95.

        Noise counts in the first side's favour. A case where it failed and another side ran is
        listed too.
        """
        reasons = [
            f"{ratio.case}: {ratio.value:.3f} of {ratio.against}'s speed"
            for ratio in self.ratios
            if ratio.value * (1 + (ratio.margin or 0)) < least
        ]
        for case in self.cases:
            first = case.cells.get(self.sides[0])
            has_run = any(cell.status == "ok" for cell in case.cells.values())
            if first and first.status != "ok" and has_run:
                reasons.append(
                    f"{case.name}: {first.status} in {self.sides[0]}, and it ran elsewhere"
                )
        return reasons

    def _unusual(
        self, figure: Literal["speed", "memory"], values_of: Callable[[Sequence[Cell]], list[float]]
    ) -> Iterator[Outlier]:
        """Finds outliers by median polish: a cell's residual beyond its case's and side's level.

        `values_of` reads from cells the speeds or the memory peaks, whichever `figure` names.
        """
        found: list[tuple[ComparedCase, str, float, float]] = []
        for case in self.cases:
            cells = {side: cell for side, cell in case.cells.items() if values_of([cell])}
            values = dict(zip(cells, values_of(list(cells.values())), strict=False))
            if len(values) > 2:
                level = statistics.median(map(math.log, values.values()))
                found += [(case, s, v, math.log(v) - level) for s, v in values.items()]
            elif len(values) == 2 and len(self.sides) == 2:  # either may be the odd one
                own, others = (values[side] for side in self.sides)
                found.append((case, self.sides[0], own, math.log(own / others)))
        norms = {}
        for side in self.sides:
            gaps = [gap for _, own, _, gap in found if own == side]
            norms[side] = statistics.median(gaps) if len(gaps) >= _CASES_FOR_A_NORM else 0
        left = [gap - norms[side] for _, side, _, gap in found]
        has_norm = len(self.cases) >= _CASES_FOR_A_NORM and left
        spread = statistics.median(map(abs, left)) if has_norm else 0
        for (case, side, value, _), gap in zip(found, left, strict=True):
            errors = [cell.error or 0 for cell in case.cells.values()] if figure == "speed" else []
            noise = _ERRORS * math.hypot(*sorted(errors)[-2:])
            if abs(gap) > max(_LEAST_OUTLIER, _SPREADS * spread, noise):
                mark: Literal["high", "low"] = "high" if gap > 0 else "low"
                yield Outlier(case.name, side, figure, value, math.expm1(gap), mark)


def _speeds(cells: Sequence[Cell]) -> list[float]:
    """The cells' samples a second, or else steps a second. Empty if they share neither unit."""
    rates = [cell.samples_per_s for cell in cells if cell.samples_per_s]
    steps = [1 / cell.step_s for cell in cells if cell.step_s]
    return next((speeds for speeds in (rates, steps) if len(speeds) == len(cells)), [])


def _peaks(cells: Sequence[Cell]) -> list[float]:
    return [cell.peak_mib for cell in cells if cell.peak_mib]
