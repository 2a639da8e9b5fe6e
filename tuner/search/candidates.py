"""Which layouts are still worth a trial."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tuner.knobs.layout import Layout
from tuner.records import Outcome, Result, Trial
from tuner.search.culprits import has_crashed
from tuner.search.rejections import far_half, is_within, kind_of, suspects
from tuner.space.dominance import Dominance


@dataclass(frozen=True)
class Candidates:
    """The layouts that have no result yet, by how soon they should be tried."""

    urgent: tuple[Layout, ...]  # one to try first, or those that were tried with no verdict
    untried: tuple[Layout, ...]  # but for those that wait while a failure's edge is bisected
    ruled_out: tuple[Layout, ...]  # untried, and sure to need more than one that ran out of memory
    rejected: tuple[Layout, ...] = ()  # untried, and expected to repeat another's failure

    @property
    def next(self) -> tuple[Layout, ...]:
        """The layouts to offer the sampler: the urgent ones, or else all untried ones."""
        return self.urgent or self.untried


def budget_spent(trials: Sequence[Trial]) -> int:
    """The number of search trials that count against `budget.trials`."""
    return sum(trial.phase == "search" and not trial.is_void for trial in trials)


class CandidatePool:
    """A space of layouts, indexed so that a large one is not searched again for each trial.

    A `place` is an index into it. `dominance` tells which layouts need at least another's memory.
    """

    def __init__(
        self,
        space: Sequence[Layout],
        dominance: Dominance,
        first: Sequence[Layout] = (),
        *,
        is_live: bool = False,
        neighbours: Callable[[Sequence[Trial]], Sequence[Layout]] | None = None,
    ) -> None:
        """`first` are layouts of the space to try before any other, in order.

        `is_live` says that trials really run, so that a second try may end otherwise.
        `neighbours` gives more layouts to offer, given the trials.
        """
        self.space, self._dominance, self._is_live = list[Layout](), dominance, is_live
        self._effective, self._places = list[Layout](), dict[Layout, int]()
        self._families: defaultdict[Hashable, list[int]] = defaultdict(list)
        self._larger: dict[Layout, list[int]] = {}
        self.too_large: Sequence[Layout] = ()  # as rehearsals have shown
        self._add(space)
        self._listed, self._neighbours = len(self.space), neighbours
        self._first = [self._places[layout.effective()] for layout in first]

    def _add(self, layouts: Sequence[Layout]) -> list[int]:
        """The places of these layouts, which are added if they are new."""
        places = []
        for layout in layouts:
            effective = layout.effective()
            places.append(self._places.setdefault(effective, len(self.space)))
            if places[-1] == len(self.space):
                self._families[self._dominance.family(effective)].append(len(self.space))
                self.space.append(layout)
                self._effective.append(effective)
                self._larger.clear()
        return places

    def candidates(self, trials: Sequence[Trial]) -> Candidates:
        """Sorts the space into urgent, untried and ruled-out layouts, given these trials."""
        offered = self._add(self._neighbours(trials)) if self._neighbours else []
        history: defaultdict[int, list[Trial]] = defaultdict(list)
        for trial in trials:
            if trial.phase == "search" and (layout := trial.layout.effective()) in self._places:
                history[self._places[layout]].append(trial)
        places = (*range(self._listed), *sorted(offered))
        left = {place: self._effective[place] for place in places if place not in history}

        def taken(places: Iterable[int]) -> tuple[Layout, ...]:
            """The layouts at these places, which are then no longer left."""
            return tuple(self.space[place] for place in places if left.pop(place, None))

        too_big = {n for x in _out_of_memory(trials) for n in self._needing_at_least(x)}
        shown = {n for x in self.too_large for n in self._needing_at_least(x.effective())}
        if history or not shown.issuperset(range(self._listed)):  # only a trial can end a study
            too_big |= shown - {*self._first}
        ruled_out = taken(sorted(too_big))
        # After a spec is narrowed, what ran outside it must not leave it with nothing to try.
        has_run = any(trial.measurement for seen in history.values() for trial in seen)
        inside = [t for t in trials if has_run or not t.measurement]
        regions = list(suspects(inside)) if self._is_live else []
        rejected = taken(sorted(n for each in regions for n in left if is_within(left[n], each)))
        for region in regions:
            taken(far_half(left, region))  # these wait while the region's edge is bisected
        urgent = [place for place in self._first if place not in history][:1]
        urgent = urgent or self._to_try_again(history, trials)
        return Candidates(
            urgent=tuple(self.space[place] for place in urgent),
            untried=tuple(self.space[place] for place in left),
            ruled_out=ruled_out,
            rejected=rejected,
        )

    def _to_try_again(
        self, history: Mapping[int, list[Trial]], trials: Sequence[Trial]
    ) -> list[int]:
        """The indices of the layouts that get another trial. `history` has each one's trials.

        One failure may be chance, unless another layout has already failed twice from that cause.
        """
        ended = {
            place: [t.result for t in seen if not t.is_void] for place, seen in history.items()
        }
        failed_twice = (both for both in ended.values() if len(both) > 1)
        recurring = {
            kind_of(a) for a, b, *_ in failed_twice if a and b and kind_of(a) == kind_of(b)
        }

        proven = {pair for trial in trials if trial.measurement for pair in trial.layout.own}

        def deserves_retry(place: int, result: Result | None) -> bool:
            is_first, last = place in self._first, history[place][-1]
            # Leaving out half of the switches that have never run tells more than a repeat.
            has_suspects = self._neighbours and not proven >= {*self.space[place].own}
            if result is None or (has_suspects and has_crashed(last) and not is_first):
                return False
            is_new = self._is_live and (is_first or kind_of(result) not in recurring)
            return result.retry == "always" or (result.retry == "if new" and is_new)

        return sorted(
            place
            for place, results in ended.items()
            if not results or (len(results) == 1 and deserves_retry(place, results[0]))
        )

    def _needing_at_least(self, failed: Layout) -> list[int]:
        """The indices of the layouts that need at least as much memory as `failed`."""
        if failed not in self._larger:
            self._larger[failed] = [
                place
                for place in self._families[self._dominance.family(failed)]
                if self._dominance.needs_at_least(self._effective[place], failed)
            ]
        return self._larger[failed]


def _out_of_memory(trials: Sequence[Trial]) -> list[Layout]:
    """The effective layouts that ran out of memory for sure, or were suspected to twice."""
    weights = Counter[Layout]()
    for trial in trials:
        if trial.result and trial.outcome is Outcome.OOM_DEVICE:
            weights[trial.layout.effective()] += 1 if trial.result.is_suspected else 2
    return [layout for layout, weight in weights.items() if weight > 1]
