"""Which layouts are still worth a trial."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import compress

from tuner.records import Outcome, Trial, deserves_another_try
from tuner.space.dominance import family, needs_at_least
from tuner.space.layout import Layout


@dataclass(frozen=True)
class Candidates:
    urgent: tuple[Layout, ...]  # one to try first, or those that were tried with no verdict
    untried: tuple[Layout, ...]
    ruled_out: tuple[Layout, ...]  # untried, and sure to need more than one that ran out of memory

    @property
    def next(self) -> tuple[Layout, ...]:
        return self.urgent or self.untried


def budget_spent(trials: Sequence[Trial]) -> int:
    return sum(trial.phase == "search" and not trial.is_void for trial in trials)


class Pool:
    """A space, indexed so that a large one is not searched again for each trial."""

    def __init__(self, space: Sequence[Layout], layers: int, first: Sequence[Layout] = ()) -> None:
        self.space, self._layers = space, layers
        self._effective = [layout.effective() for layout in space]
        self._places = {layout: place for place, layout in enumerate(self._effective)}
        self._first = [self._places[layout.effective()] for layout in first]
        self._families: defaultdict[Hashable, list[int]] = defaultdict(list)
        for place, layout in enumerate(self._effective):
            self._families[family(layout)].append(place)
        self._larger: dict[Layout, list[int]] = {}

    def candidates(self, trials: Sequence[Trial]) -> Candidates:
        history: defaultdict[int, list[Trial]] = defaultdict(list)
        too_big: set[int] = set()
        suspected: set[Layout] = set()
        for trial in trials:
            layout = trial.layout.effective()
            if trial.phase == "search" and layout in self._places:
                history[self._places[layout]].append(trial)
            if trial.result and trial.outcome is Outcome.OOM_DEVICE:
                if not trial.result.is_suspected or layout in suspected:
                    too_big.update(self._needing_at_least(layout))
                suspected.add(layout)
        urgent = sorted(place for place, seen in history.items() if deserves_another_try(seen))
        urgent = [place for place in self._first if place not in history][:1] or urgent
        is_open = [True] * len(self.space)
        for place in (*history, *too_big):
            is_open[place] = False
        return Candidates(
            urgent=tuple(self.space[place] for place in urgent),
            untried=tuple(compress(self.space, is_open)),
            ruled_out=tuple(self.space[place] for place in sorted(too_big - history.keys())),
        )

    def _needing_at_least(self, failed: Layout) -> list[int]:
        if failed not in self._larger:
            self._larger[failed] = [
                place
                for place in self._families[family(failed)]
                if needs_at_least(self._effective[place], failed, self._layers)
            ]
        return self._larger[failed]
