"""The search's second level: the switches of a structure.

A structure is a layout's other knobs. Each is listed once, with the bundle of switches that an
expert would start from. Other bundles are its neighbours, which are made only when asked for.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import filterfalse
from operator import attrgetter

from tuner.knobs.knob import Knob, Value
from tuner.knobs.layout import CORE, GBS, MBS, Layout
from tuner.space.rules import Problem, Rule

Bundle = Mapping[str, Value]  # by a switch's name; one that it lacks is off
_Preferences = Sequence[tuple[Knob, Sequence[Value | None], Sequence[Rule]]]
_MOST_VALUES = 8  # of one switch, among a layout's neighbours
_DECIDES_SWITCHES = attrgetter("own", *(knob.name for knob in CORE if knob not in (MBS, GBS)))


class Switches:
    """A problem's switches. Of the batch, they read only if mbs or the accumulation is 1."""

    def __init__(self, problem: Problem) -> None:
        self._problem, spec = problem, problem.spec
        self.knobs = tuple(knob for knob in problem.trainers_knobs if knob.level == "switch")
        self._names = {knob.name for knob in self.knobs}
        self._rules = {k: [rule for rule in problem.rules if rule.knob is k] for k in self.knobs}
        self._allowed = {k: getattr(spec.knobs, k.name) or k.values for k in self.knobs}
        named = spec.baseline.as_dict() if spec.baseline else {}
        stated = {**spec.command.switches, **named}
        self.users: Bundle = {name: stated[name] for name in stated if name in self._names}
        self.start: Bundle = {knob.name: self._first_value(knob) for knob in self.knobs}

    @property
    def are_free(self) -> bool:
        """True if some switch may take more than one value."""
        return any(len(values) > 1 for values in self._allowed.values())

    def values(self, knob: Knob) -> Sequence[Value]:
        """The values that the spec allows a switch."""
        return self._allowed[knob]

    def _first_value(self, knob: Knob) -> Value:
        """The user's value if they have the switch on, or else an expert's, as far as allowed."""
        own = self.users.get(knob.name, knob.default)
        expert = True if knob.is_lossy and knob.name in self._problem.spec.allow else knob.expert
        liked = (None if own == knob.default else own, expert, knob.default)
        allowed = self.values(knob)
        return next((value for each in liked for value in allowed if value == each), allowed[0])

    def structure(self, layout: Layout) -> Layout:
        """The layout without its switches."""
        return layout.with_own(tuple(pair for pair in layout.own if pair[0] not in self._names))

    def carried(self, layout: Layout) -> Bundle:
        """The layout's bundle for another structure. A switch that is idle in it starts afresh."""
        return {
            k.name: layout[k] if k.has_effect(layout) else self.start[k.name] for k in self.knobs
        }

    def with_bundle(self, layout: Layout, bundle: Bundle) -> Layout | None:
        """The layout with as much of the bundle as its structure takes, or None if not valid."""
        found = self._first_valid(self.structure(layout), self._preferences(bundle))
        return found if isinstance(found, Layout) else None

    def started(self, structures: Iterable[Layout]) -> tuple[list[Layout], dict[Rule, Layout]]:
        """The structures with the starting bundle, and for each rule one that it left no value."""
        layouts, refused = [], dict[Rule, Layout]()
        known: dict[object, Layout | Rule] = {}
        start = self._preferences(self.start)
        for structure in structures:
            key = _DECIDES_SWITCHES(structure), structure.mbs > 1, structure.micro_batches > 1
            found = known.get(key) or known.setdefault(key, self._first_valid(structure, start))
            if isinstance(found, Rule):
                refused.setdefault(found, structure)
            else:
                layouts.append(structure.with_own(found.own))
        return layouts, refused

    def neighbours(self, layout: Layout) -> Iterator[Layout]:
        """The layouts that differ in one switch, and in those that depend on it."""
        bundle = self.carried(layout)
        for knob in filterfalse(self._waits, self.knobs):
            others = [value for value in self._allowed[knob] if value != layout[knob]]
            before = self._before(layout, knob)
            valid = [value for value in others if not self._broken(before, knob, value)]
            for value in _spread(valid) if knob.has_effect(before) else ():
                if found := self.with_bundle(layout, {**bundle, knob.name: value}):
                    yield found

    def _waits(self, knob: Knob) -> bool:
        """True for a lever that only a finding brings in, as the user has not asked for it."""
        spec = self._problem.spec
        if knob.is_lossy:
            return bool(knob.cures) and knob.name not in spec.allow
        is_listed = self._allowed[knob] != spec.command.offered.get(knob.name)
        return bool(knob.cures) and knob.expert is None and not is_listed

    def _before(self, layout: Layout, knob: Knob) -> Layout:
        """The layout without this switch and those after it."""
        later = {each.name for each in self.knobs[self.knobs.index(knob) :]}
        return layout.with_own(tuple(pair for pair in layout.own if pair[0] not in later))

    def _broken(self, layout: Layout, knob: Knob, value: Value | None) -> Rule | None:
        changed = layout.with_value(knob, value)
        return next((r for r in self._rules[knob] if not r.holds(changed, self._problem)), None)

    def _preferences(self, bundle: Bundle) -> _Preferences:
        """Each switch that has a choice or a rule, with its values from the bundle's down."""
        found = []
        for knob in self.knobs:
            wanted, allowed = bundle.get(knob.name, knob.default), self._allowed[knob]
            first = wanted if wanted in allowed else self.start[knob.name]
            # The user's optimisation is dropped where it is not valid. A spec's pin must hold.
            may_go = knob.name in self.users or knob.default in allowed
            if first != knob.default or self._rules[knob]:
                values = (first, *[knob.default] * may_go, *allowed)
                found.append((knob, values, self._rules[knob]))
        return found

    def _first_valid(self, layout: Layout, preferences: _Preferences) -> Layout | Rule:
        """Sets each switch to its first valid value. If one has none, returns the rule."""
        for knob, values, rules in preferences:
            for value in values:
                changed = layout.with_value(knob, value)
                broken = rules and [r for r in rules if not r.holds(changed, self._problem)]
                if not broken:
                    layout = changed
                    break
            else:
                return broken[0]
        return layout


def _spread(values: Sequence[Value]) -> Sequence[Value]:
    """At most `_MOST_VALUES` of them, evenly spaced."""
    return values[:: -(-len(values) // _MOST_VALUES) or 1]
