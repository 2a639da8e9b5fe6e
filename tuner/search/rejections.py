"""What the failures of some layouts say about the others.

A suspect is a region of layouts that should fail alike: those that meet each of its conditions.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from math import inf
from statistics import median_high
from typing import NamedTuple

from tuner.knobs.knob import Value
from tuner.knobs.layout import CORE_BY_NAME, Layout
from tuner.knobs.switches import SWITCHES_BY_NAME
from tuner.records import Outcome, Result, Trial
from tuner.search.culprits import has_crashed

# The words by which trainers' messages name a knob.
_WORDS = {
    "mp": r"tensor.(model.)?parallel|\be?tp\b",
    "pp": r"pipeline|\bpp\b",
    "cp": r"context.parallel|\bcp\b",
    "dp": r"data.parallel|\bdp\b",
    "ep": r"expert.(model.)?parallel|\bep\b",
    "mbs": r"micro.?batch|\bmbs\b|\bgbs\b",
    "interleave": r"virtual|interleav|\bvpp?\b",
    "zero": r"\bzero\b|stage [123]\b|distributed.optimizer",
    "recompute": r"recomput|checkpointing",
    "recompute_layers": r"recompute.num.layers",
    "sequence_parallel": r"sequence.parallel",
}
_INDIVISIBLE = r"divisible|divide|multiple of"  # 4 may divide what 3 and 6 do not


class Condition(NamedTuple):
    """A knob has one of the failures' values, or lies beyond one: above if `side` is 1."""

    name: str
    values: frozenset[Value | None]
    side: int = 0  # 0 where the values have no order

    def gap(self, layout: Layout) -> float:
        """How far the layout is from meeting the condition; 0 if it does."""
        value = _value(layout, self.name)
        if self.side and isinstance(value, int | float):
            return max(0, min(self.side * (float(each or 0) - value) for each in self.values))
        return 0 if value in self.values else inf


Suspect = Mapping[Condition, float]  # each with the gap of the nearest layout that ran


def kind_of(result: Result) -> tuple[Outcome, str]:
    """A failure's outcome and cause, without its rank, its hosts and its numbers."""
    hosts = "".join(rf"\b{re.escape(host)}\b|" for host in result.hosts)
    varying = rf"^rank \d+ on \S+: |{hosts}0x[\da-f]+|\d+(\.\d+)?"
    return result.outcome, re.sub(varying, "", result.cause or "")


def suspects(trials: Sequence[Trial]) -> Iterator[Suspect]:
    """The regions that failures rule out. None holds a layout that has run.

    A rejection rules out its values of the knobs that it names. Any failure that has happened
    twice rules out what lies at or beyond it, in the knobs that set it apart from what ran.
    """
    ran = {t.layout.effective() for t in trials if t.measurement}
    accepted = ran | {t.layout.effective() for t in trials if t.state == "pruned"}
    proven = {pair for layout in ran for pair in layout.own}
    good_hosts = {host for t in trials if t.result and t.measurement for host in t.result.hosts}
    by_kind = defaultdict[tuple[Outcome, str], list[tuple[Layout, str | None]]](list)
    for trial in trials:
        # Where a switch has never run, it is the likelier cause: see culprits.py.
        is_explained = any(name in SWITCHES_BY_NAME for name, _ in {*trial.layout.own} - proven)
        has_failed = has_crashed(trial) or trial.outcome is Outcome.OOM_HOST
        if trial.result and has_failed and not is_explained:
            by_kind[kind_of(trial.result)].append((trial.layout.effective(), trial.result.blamed))
    for (outcome, cause), failures in by_kind.items():
        layouts, hosts = [x for x, _ in failures], {host for _, host in failures}
        is_rejection = outcome is Outcome.INVALID_CONFIG
        passed = accepted if is_rejection else ran
        may_be_the_node = len(hosts) == 1 and hosts.isdisjoint({None, *good_hosts})
        # A failure that has met a layout that also ran comes by chance, or from a node.
        if passed and passed.isdisjoint(layouts) and not may_be_the_node:
            is_ordered = not re.search(_INDIVISIBLE, cause, re.IGNORECASE)
            yield from _repeated(layouts, passed, is_ordered=is_ordered)
    for trial in trials if accepted else ():
        is_rejection = trial.outcome is Outcome.INVALID_CONFIG
        if trial.result and is_rejection and proven >= {*trial.layout.own}:
            yield from _named(trial.layout.effective(), trial.result.cause or "", accepted)


def _named(rejected: Layout, cause: str, accepted: Set[Layout]) -> Iterator[Suspect]:
    """The rejected layout's values of the knobs that the trainer's message names."""
    message = re.sub(r"^rank \d+ on \S+: ", "", cause)
    named = [name for name, words in _WORDS.items() if re.search(words, message, re.IGNORECASE)]
    suspect = {Condition(name, frozenset({_value(rejected, name)})): inf for name in named}
    if not any(is_within(x, suspect) for x in accepted):
        yield suspect


def _repeated(
    failed: Sequence[Layout], passed: Set[Layout], *, is_ordered: bool
) -> Iterator[Suspect]:
    """A region for each group of two or more failures that has no passed layout among them."""
    groups: list[list[Layout]] = []
    for layout in failed:
        group = next((g for g in groups if _apart([*g, layout], passed, is_ordered)), None)
        if group:
            group.append(layout)
        else:
            groups.append([layout])
    return (_apart(group, passed, is_ordered) for group in groups if len(group) > 1)


def _apart(failed: Sequence[Layout], passed: Set[Layout], is_ordered: bool) -> Suspect:
    """The conditions that tell the failed layouts from the passed ones; empty if none do.

    Only the nearest passed layouts count: one that breaks what another does, and more, adds
    nothing. Where several knobs may be the cause, the region needs them all.
    """
    conditions = []
    for name in {name for x in (*failed, *passed) for name in x.as_dict()}:
        values = frozenset(_value(x, name) for x in failed)
        has_order = is_ordered and all(type(value) in (int, float) for value in values)
        conditions += [Condition(name, values, side) for side in ((1, -1) if has_order else (0,))]
    broken = {x: frozenset(each for each in conditions if each.gap(x)) for x in passed}
    distinct = set(broken.values())
    nearest = [x for x in passed if not any(other < broken[x] for other in distinct)]
    return {
        each: min(each.gap(x) for x in nearest if each in broken[x])
        for each in sorted({each for x in nearest for each in broken[x]}, key=lambda c: c[::2])
    }


def is_within(layout: Layout, suspect: Suspect) -> bool:
    """True if the layout meets each of the suspect's conditions."""
    return not any(condition.gap(layout) for condition in suspect)


def far_half(layouts: Mapping[int, Layout], suspect: Suspect) -> Iterator[int]:
    """The keys of the layouts past the middle, between what ran and a suspect's edge.

    While they wait, each failure halves the values in doubt. The near half is never empty.
    """
    for condition, widest in suspect.items():
        others = {each: gap for each, gap in suspect.items() if each != condition}
        gaps = {
            key: gap
            for key, x in layouts.items()
            if 0 < (gap := condition.gap(x)) < widest and is_within(x, others)
        }
        middle = median_high({*gaps.values()} or {0})
        yield from (key for key, gap in gaps.items() if gap < middle)


def _value(layout: Layout, name: str) -> Value | None:
    """A knob's value by its name; None for a switch that is off."""
    return getattr(layout, name) if name in CORE_BY_NAME else dict(layout.own).get(name)
