"""What differs between the user's job and the best layout: its knobs, and its launch script.

The baseline is the user's present layout.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

from tuner.export.script import launch_script
from tuner.knobs.knob import Value
from tuner.records import Trial
from tuner.results.ranking import Ranking

_MOST_LAYOUTS = 200  # valuing a change fits a Gaussian process, which is cubic in the trials


class Change(Protocol):
    """Knobs that change together, and the factor on speed that they bring."""

    @property
    def before(self) -> Mapping[str, Value]: ...
    @property
    def after(self) -> Mapping[str, Value]: ...
    @property
    def speedup(self) -> float: ...
    @property
    def source(self) -> str: ...
    @property
    def is_lossy(self) -> bool: ...


ChangesOf = Callable[[Ranking], Sequence[Change]]


@dataclass(frozen=True)
class Changes:
    """The way from the baseline to the best layout."""

    steps: Sequence[Change]
    layouts: int | None  # that they were valued from, if not from all
    removed: list[str]  # lines of the baseline's launch script that the best layout's lacks
    added: list[str]

    @classmethod
    def of(cls, ranking: Ranking, changes_of: ChangesOf) -> Self | None:
        """None unless both layouts ran, and they differ."""
        best, baseline = ranking.best, next((e for e in ranking.ranked if e.is_baseline), None)
        if best is None or baseline is None or best.layout.effective() == ranking.baseline:
            return None
        fewer = _with_fewer_layouts(ranking)
        before, after = (_script_lines(ranking, trial) for trial in (baseline.trial, best))
        return cls(
            steps=changes_of(fewer),
            layouts=None if fewer is ranking else len(fewer.ranked),
            removed=[line for line in before if line not in after],
            added=[line for line in after if line not in before],
        )


def _with_fewer_layouts(ranking: Ranking) -> Ranking:
    """A large study cut down to its fastest layouts, its finalists and the baseline."""
    if len(ranking.ranked) <= _MOST_LAYOUTS:
        return ranking
    best = ranking.best and ranking.best.layout.effective()
    kept = {
        each.layout.effective()
        for place, each in enumerate(ranking.ranked)
        if place < _MOST_LAYOUTS or each.repeats or each.is_baseline
    }
    trials = tuple(t for t in ranking.trials if (x := t.layout.effective()) in kept or x == best)
    fewer = replace(ranking, trials=trials)
    # The loss check's tolerances come from all trials, so fewer could have another winner.
    return fewer if fewer.best == ranking.best else ranking


def _script_lines(ranking: Ranking, trial: Trial) -> list[str]:
    """The lines of the trial's launch script, without its comments and indentation."""
    lines = (line.strip() for line in launch_script(ranking, trial).splitlines())
    return [line for line in lines if not line.startswith("#")]
