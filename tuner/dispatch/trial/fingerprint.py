"""Puts together what the probe saw of the job in each rank."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tuner.knobs.layout import Layout
from tuner.records import Batch, Fingerprint, Settings, StepRecord

Seen = dict[str, Any]


class Ranks:
    """Collects the ranks' reports on the job."""

    def __init__(self) -> None:
        self._seen = defaultdict[int, Seen](dict)

    def take(self, rank: int, report: Mapping[str, Any]) -> None:
        """Adds a report to the rank's earlier ones."""
        seen = self._seen[rank]
        for name, value in report.items():
            seen[name] = seen.get(name, {}) | value if isinstance(value, dict) else value

    @property
    def worst_case(self) -> str | None:
        """The worst case that a rank has begun and not finished."""
        return self._first("trying")

    @property
    def watched(self) -> Mapping[str, Any]:
        """What the probe has found out about a script, or why it refused it."""
        seen = [self._seen[rank].get("watched", {}) for rank in sorted(self._seen)]
        return next((each for each in seen if "refusal" in each), next(filter(None, seen), {}))

    def having(self, name: str) -> list[Seen]:
        """The reports of the ranks that have sent this one, in rank order."""
        return [self._seen[rank] for rank in sorted(self._seen) if name in self._seen[rank]]

    def fingerprint(self, layout: Layout, steps: Sequence[StepRecord]) -> Fingerprint | None:
        """The job's fingerprint, or None if the probe could not follow a step."""
        ranks = [self._seen[rank] for rank in range(layout.dp * layout.cp * layout.mp * layout.pp)]
        if not all("rounding" in each for each in ranks):
            problem = self._first("problem")
            return Fingerprint(problem=problem) if problem else None
        # Replicas hold the same weights. Their gradients are not averaged here, as they should
        # have been reduced. All other ranks hold parts of one model.
        parts = [*{tuple(x["weights"]): x for x in reversed(ranks) if "weights" in x}.values()]
        skips = next(place for place, step in enumerate(steps) if step.is_applied)
        findings = {each["neighbours"] for each in ranks if "neighbours" in each}
        return Fingerprint(
            settings=_distinct(each["settings"] for each in ranks),
            schedule=_distinct(each["schedule"] for each in ranks),
            batch=_batch(ranks, layout, 1 + max(skips, ranks[0]["skips"])),
            sums=tuple(_totals(each["sums"] for each in parts).items()),
            weights=_added(each["weights"] for each in parts),
            gradient=_added(each["gradient"] for each in parts),
            rounding=max(each["rounding"] for each in ranks),
            neighbours=max(findings, default=None),
            survived=tuple(ranks[0].get("survived", {}).values()),
            problem=self._first("problem"),
        )

    def _first(self, name: str) -> str | None:
        return next((each[name] for each in self._seen.values() if each.get(name)), None)


def _batch(ranks: Sequence[Seen], layout: Layout, attempts: int) -> Batch | None:
    """One step's batch, from the first stage. Its ranks come first, and mp ranks share samples."""
    sums = _totals(each["batch"] for each in ranks[: len(ranks) // layout.pp])
    if not sums.get("samples"):
        return None
    length = sums["tokens"] / sums["samples"]
    variance = sums["squares"] / sums["samples"] - length**2
    return Batch(
        samples=sums["samples"] / (attempts * layout.mp * layout.cp),
        tokens=sums["tokens"] / (attempts * layout.mp),
        variance=max(0, variance),
        digest=sums["digest"] / layout.mp,
        has_padding=bool(sums["maybe_padded"]) and variance > 0,
        is_text=not sums["floats"],
    )


def _totals(each_ranks: Iterable[Mapping[str, float]]) -> dict[str, float]:
    found = defaultdict[str, float](float)
    for sums in each_ranks:
        for name, value in sums.items():
            found[name] += value
    return dict(found)


def _added(sketches: Iterable[Sequence[float]]) -> tuple[float, ...]:
    return tuple(float(np.sum(column)) for column in zip(*sketches, strict=True))


def _distinct(each_ranks: Iterable[Mapping[str, Sequence[float]]]) -> Settings:
    """Each setting's values over the ranks, which may hold different parameter groups."""
    found = defaultdict[str, set[float]](set)
    for settings in each_ranks:
        for name, values in settings.items():
            found[name].update(float(f"{x:.6g}") for x in values if np.isfinite(x))
    return tuple((name, tuple(sorted(values))) for name, values in found.items() if values)
