"""Which layouts are still worth a trial."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tuner.records import Outcome, Trial
from tuner.space.dominance import needs_at_least
from tuner.space.layout import Layout

# These say nothing about the layout and cost none of the budget.
_VOID = (Outcome.INTERRUPTED, Outcome.USER_ERROR)
_INFRA_TRIES = 2


@dataclass(frozen=True)
class Candidates:
    unfinished: tuple[Layout, ...]  # tried with no verdict; these go first
    untried: tuple[Layout, ...]
    ruled_out: int  # untried, and sure to need more than one that ran out of memory

    @property
    def next(self) -> tuple[Layout, ...]:
        return self.unfinished or self.untried


def budget_spent(trials: Sequence[Trial]) -> int:
    return sum(trial.phase == "search" and trial.outcome not in _VOID for trial in trials)


def candidates(space: Sequence[Layout], trials: Sequence[Trial], layers: int) -> Candidates:
    history: defaultdict[Layout, list[Outcome | None]] = defaultdict(list)
    for trial in trials:
        history[trial.layout.effective()].append(trial.outcome)
    too_big = [layout for layout, seen in history.items() if Outcome.OOM_DEVICE in seen]
    unfinished, untried, ruled_out = [], [], 0
    for layout in space:
        effective = layout.effective()
        if outcomes := history.get(effective):
            if _deserves_another_try(outcomes):
                unfinished.append(layout)
        elif any(needs_at_least(effective, failed, layers) for failed in too_big):
            ruled_out += 1
        else:
            untried.append(layout)
    return Candidates(tuple(unfinished), tuple(untried), ruled_out)


def _deserves_another_try(outcomes: Sequence[Outcome | None]) -> bool:
    counted = [outcome for outcome in outcomes if outcome not in _VOID]
    return len(counted) < _INFRA_TRIES and all(outcome is Outcome.INFRA for outcome in counted)
