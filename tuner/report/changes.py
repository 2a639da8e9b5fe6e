"""What differs between the user's job and the best layout: its knobs, and its launch script.

The baseline is the user's present layout.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tuner.export.script import launch_script
from tuner.records import Trial
from tuner.results.ranking import Ranking
from tuner.study.changes import Change, changes_of


@dataclass(frozen=True)
class Changes:
    """The way from the baseline to the best layout."""

    steps: Sequence[Change]
    removed: list[str]  # lines of the baseline's launch script that the best layout's lacks
    added: list[str]

    @classmethod
    def of(cls, ranking: Ranking) -> Self | None:
        """None unless both layouts ran, and they differ."""
        best, baseline = ranking.best, next((e for e in ranking.ranked if e.is_baseline), None)
        if best is None or baseline is None or best.layout.effective() == ranking.baseline:
            return None
        before, after = (_script_lines(ranking, trial) for trial in (baseline.trial, best))
        return cls(
            steps=changes_of(ranking),
            removed=[line for line in before if line not in after],
            added=[line for line in after if line not in before],
        )


def _script_lines(ranking: Ranking, trial: Trial) -> list[str]:
    """The lines of the trial's launch script, without its comments and indentation."""
    lines = (line.strip() for line in launch_script(ranking, trial).splitlines())
    return [line for line in lines if not line.startswith("#")]
