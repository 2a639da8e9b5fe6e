"""Enumerates the search space: every valid layout, once."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from tuner.errors import InputError
from tuner.knobs.knob import Knob
from tuner.knobs.layout import CP, DP, EP, GBS, INTERLEAVE, MBS, MP, PP, RECOMPUTE_LAYERS, Layout
from tuner.space.rules import Problem, Rule, largest_chunk
from tuner.space.switching import Switches
from tuner.spec.knob_sections import NamedLayout
from tuner.spec.schema import Spec

MAX_LAYOUTS = 500_000


@cache
def _divisors(number: int) -> list[int]:
    low = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({1, *low, *(number // d for d in low)})


# What `free` means for each size, given the knobs before it. Other knobs declare their values.
_FREE: dict[Knob, Callable[[Layout, Problem], Sequence[int]]] = {
    MP: lambda x, p: _divisors(p.gpus),
    PP: lambda x, p: _divisors(p.gpus // x.mp),
    CP: lambda x, p: _divisors(p.gpus // (x.mp * x.pp)),
    DP: lambda x, p: [max(1, p.gpus // (x.mp * x.pp * x.cp))],
    EP: lambda x, p: _divisors(p.spec.model.experts if p.spec.model else 1),
    MBS: lambda x, p: _divisors(x.gbs // x.dp),
    INTERLEAVE: lambda x, p: range(1, p.spec.layers // x.pp + 1 if x.pp > 1 else 2),
    RECOMPUTE_LAYERS: lambda x, p: range(1, largest_chunk(x, p) + 1),
}


def enumerate_layouts(problem: Problem) -> list[Layout]:
    """Each valid structure that the spec allows, with its starting switches; and the baseline."""
    layouts = _listed(problem) or _allowed_by_knobs(problem)
    baseline = baseline_of(problem)
    if baseline is None:
        return layouts
    # An idle knob is listed at its lowest value. The baseline keeps the user's, as ZeRO 3 at dp 1.
    sizes, effective = (baseline.mp, baseline.pp, baseline.mbs), baseline.effective()
    listed = [
        baseline if (x.mp, x.pp, x.mbs) == sizes and x.effective() == effective else x
        for x in layouts
    ]
    return listed if any(x is baseline for x in listed) else [*listed, baseline]


def baseline_of(problem: Problem) -> Layout | None:
    """The user's present layout. It need not be among the knobs' values, but must be valid."""
    named = problem.spec.baseline
    return _runnable(named, problem, "baseline") if named else None


def completed(named: NamedLayout, problem: Problem) -> Layout:
    """Completes a named layout.

    By default dp takes the GPUs left, gbs is the spec's first, and switches are the command's.
    """
    spec, dp = problem.spec, max(1, problem.gpus // (named.mp * named.pp * named.cp))
    unnamed = {"dp": dp, "gbs": spec.gbs[0], **spec.command.switches}
    return Layout.of(unnamed | named.as_dict(), problem.own_knobs)


def as_planned(named: NamedLayout, problem: Problem) -> Layout:
    """Completes a layout with the starting bundle, unless it names its own as a plan prints it."""
    layout, switches, values = completed(named, problem), Switches(problem), named.as_dict()
    if any(values.get(knob.name) is True for knob in switches.knobs if knob.is_searched):
        return layout
    started = switches.with_bundle(layout, {**switches.start, **values}) or layout
    return Layout.of(started.as_dict() | values, problem.own_knobs)


def broken_rules(layout: Layout, problem: Problem) -> list[str]:
    """A message for each rule that the layout breaks, with a cause before what follows from it."""
    places = {knob: place for place, knob in enumerate(problem.knobs)}
    rules = sorted(problem.rules, key=lambda rule: places.get(rule.knob, len(places)))
    return [rule.explain(layout, problem) for rule in rules if not rule.holds(layout, problem)]


def is_in_space(layout: Layout, problem: Problem) -> bool:
    """Whether a search may try this layout, or one that does the same work."""
    baseline = baseline_of(problem)
    is_baseline = baseline is not None and baseline.effective() == layout.effective()
    return is_baseline or is_listed(layout, problem)


def _runnable(named: NamedLayout, problem: Problem, field: str) -> Layout:
    """The completed layout. If it cannot run, raises an error that names the spec's `field`."""
    spec, layout = problem.spec, completed(named, problem)
    broken = broken_rules(layout, problem)
    if layout.gbs not in spec.gbs:
        broken.append(f"its gbs {layout.gbs} is not the spec's, so speeds would not compare.")
    broken += [f"{name} is not under own_knobs." for name in named.own.keys() - spec.own_knobs]
    if broken:
        heading = f"{spec.name}: {field}: {layout} cannot run on {problem.devices}."
        raise InputError("\n  ".join([f"{heading} Change or remove it.", *broken]))
    return layout


def _listed(problem: Problem) -> list[Layout]:
    """The layouts under the spec's `layouts`, without those that repeat another's work."""
    layouts = (_runnable(named, problem, "layouts") for named in problem.spec.layouts)
    return list({layout.effective(): layout for layout in layouts}.values())


def is_listed(layout: Layout, problem: Problem) -> bool:
    """True if the spec's `layouts`, or else its knob values and the rules, admit the layout."""
    if listed := problem.spec.layouts:
        return any(completed(named, problem).effective() == layout.effective() for named in listed)
    if dict(layout.own).keys() - {knob.name for knob in problem.own_knobs}:
        return False
    switches = Switches(problem)
    for knob in problem.knobs:
        allowed = knob not in switches.knobs and _allowed(problem.spec, knob)
        if allowed and layout[knob] not in allowed and knob.has_effect(layout):
            return False
    is_allowed = switches.with_bundle(layout, dict(layout.own)) == layout
    return is_allowed and all(rule.holds(layout, problem) for rule in problem.rules)


def _allowed_by_knobs(problem: Problem) -> list[Layout]:
    """Sets one knob at a time, and applies each rule as soon as its knobs are set."""
    layouts, earlier_rules, switches = [Layout()], list[str](), Switches(problem)
    structural = [knob for knob in problem.knobs if knob not in switches.knobs]
    for knob in (*structural, *[None] * bool(switches.knobs)):
        layouts, refused = _extend(layouts, knob, problem) if knob else switches.started(layouts)
        if not layouts:
            raise InputError(_why_empty(problem, refused, earlier_rules))
        earlier_rules += [rule.name for rule in refused]
    return layouts


def _allowed(spec: Spec, knob: Knob) -> Sequence[Any]:
    """The knob's values in this spec, in rising order; empty for a free size."""
    if knob.name in spec.own_knobs:
        return knob.values
    listed = spec.gbs if knob is GBS else getattr(spec.knobs, knob.name)
    return sorted(set(listed), key=knob.rank) if listed else knob.values


def _extend(
    layouts: Sequence[Layout], knob: Knob, problem: Problem
) -> tuple[list[Layout], dict[Rule, Layout]]:
    """Extends each partial layout with each value of `knob`.

    Returns the valid results, and for each rule that refused any, the first that it refused.
    """
    allowed = _allowed(problem.spec, knob) or [knob.default] * (knob in problem.unbound)
    rules = [rule for rule in problem.rules if rule.knob is knob]
    if not rules and list(allowed) == [knob.default]:
        return list(layouts), {}
    extended: list[Layout] = []
    refused: dict[Rule, Layout] = {}
    tried = 0
    for partial in layouts:
        values = allowed or _FREE[knob](partial, problem)
        # An idle knob takes its lowest allowed value: a pin is kept, and nothing is listed twice.
        values = values if knob.has_effect(partial) else values[:1]
        tried += len(values)
        if tried > MAX_LAYOUTS:
            raise InputError(
                f"{problem.spec.name} has over {MAX_LAYOUTS:,} layouts on {problem.devices}. "
                "List fewer values under `knobs`: mbs, interleave and recompute_layers add most."
            )
        for value in values:
            layout = partial.with_value(knob, value)
            broken = [rule for rule in rules if not rule.holds(layout, problem)]
            for rule in broken:
                refused.setdefault(rule, layout)
            if not broken:
                extended.append(layout)
    return extended, refused


def _why_empty(problem: Problem, refused: dict[Rule, Layout], earlier_rules: list[str]) -> str:
    """The error message for an empty space, with the rules that refused its last layouts."""
    lines = [
        f"{problem.spec.name} has no valid layout on {problem.devices}. These rules emptied it:",
        *(f"  {rule.explain(layout, problem)}" for rule, layout in refused.items()),
    ]
    if earlier_rules:
        lines.append(f"Before them, other layouts fell to: {', '.join(earlier_rules)}.")
    return "\n".join(lines)
