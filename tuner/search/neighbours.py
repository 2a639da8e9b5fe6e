"""The other bundles of switches that are worth offering, given the trials so far."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tuner.knobs.layout import Layout
from tuner.knobs.switches import added_start_s
from tuner.records import Trial
from tuner.search.culprits import chances_broken, has_crashed
from tuner.space.switching import Bundle, Switches

_ANCHORS = 3  # the fastest trials, whose switches are changed one at a time
_LIKELY = 60  # structures that are offered with the best bundle so far
_TUNED_UNTRIED = 6  # structures whose switches are changed before they have run
_SUSPECT = 0.15  # the chance of being broken from which a value is worth leaving out


@dataclass(frozen=True)
class Neighbours:
    """Gives the neighbours of the best few structures. They follow from the trials alone."""

    switches: Switches
    likeliest: Sequence[Layout]  # the space, as the cost models rank it
    outside: Layout | None = None  # a baseline whose structure the spec's knobs leave out

    def __call__(self, trials: Sequence[Trial]) -> list[Layout]:
        """The layouts to offer beside the space's own. Some may have been tried."""
        searched = [trial for trial in trials if trial.phase == "search"]
        speeds = {t.layout: t.measurement.sustained_per_s for t in searched if t.measurement}
        anchors = sorted(speeds, key=speeds.__getitem__, reverse=True)[:_ANCHORS]
        too_large = [trial.layout for trial in searched if trial.state == "pruned"][-1:]
        # A switch that is slow to start is tried on the leader, or to make a layout fit.
        first = (anchors or too_large)[:1]
        found = [
            each
            for x in (*anchors, *too_large)
            for each in self.switches.neighbours(x)
            if x in first or not added_start_s(each, x)
        ]
        # An expert's switch is turned off only once the structure has been tried.
        for x in self.likeliest[:_TUNED_UNTRIED]:
            on = {pair for pair in x.own if pair[1] is True}
            found += (
                each
                for each in self.switches.neighbours(x)
                if on <= {*each.own} and not added_start_s(each, x)
            )
        crashed = [trial.layout for trial in searched if has_crashed(trial)][-1:]
        structures = (*anchors, *crashed, *self.likeliest[:_LIKELY])
        for bundle in self._bundles(anchors[:1], searched):
            found += filter(None, (self.switches.with_bundle(x, bundle) for x in structures))
        return [*filter(self.is_inside, dict.fromkeys(found))]

    def is_inside(self, layout: Layout) -> bool:
        """False for the structure of a baseline that the spec's knobs leave out."""
        structure = self.switches.structure
        return not self.outside or structure(layout) != structure(self.outside)

    def _bundles(self, best: Sequence[Layout], trials: Sequence[Trial]) -> Iterator[Bundle]:
        """The best bundle so far and the starting one, whole and without what may be broken."""
        start, users = self.switches.start, self.switches.users
        chances = chances_broken(trials, users)
        suspects = [
            name
            for (name, value), chance in chances.items()
            if chance > _SUSPECT and value == start.get(name)
        ]
        yield from map(self.switches.carried, best)
        half = len(suspects) // 2
        # Either half finds the culprit among n in about log2(n) trials.
        for left_out in dict.fromkeys(map(tuple, (suspects, suspects[:half], suspects[half:]))):
            kept = {name: value for name, value in start.items() if name not in left_out}
            yield {**users, **kept}
