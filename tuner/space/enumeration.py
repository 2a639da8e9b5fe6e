"""Every valid layout, once."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import islice, product
from typing import Any, get_args

from tuner.errors import InputError
from tuner.space.layout import KNOBS, Layout
from tuner.space.rules import Problem, Rule, largest_chunk
from tuner.spec.fields import Recompute
from tuner.spec.schema import Baseline, Spec

MAX_LAYOUTS = 500_000
_RECOMPUTE: tuple[Recompute, ...] = get_args(Recompute)


@cache
def _divisors(number: int) -> list[int]:
    low = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({1, *low, *(number // d for d in low)})


# What `free` means for each knob, given the knobs before it.
_FREE: dict[str, Callable[[Layout, Problem], Sequence[object]]] = {
    "mp": lambda x, p: _divisors(p.gpus),
    "pp": lambda x, p: _divisors(p.gpus // x.mp),
    "cp": lambda x, p: _divisors(p.gpus // (x.mp * x.pp)),
    "dp": lambda x, p: [max(1, p.gpus // (x.mp * x.pp * x.cp))],
    "ep": lambda x, p: _divisors(p.spec.model.experts if p.spec.model else 1),
    "mbs": lambda x, p: _divisors(x.gbs // x.dp),
    "interleave": lambda x, p: range(1, p.spec.layers // x.pp + 1 if x.pp > 1 else 2),
    "scatter_gather": lambda x, p: (False, True),
    "zero": lambda x, p: range(4),
    "recompute": lambda x, p: _RECOMPUTE,
    "recompute_layers": lambda x, p: range(1, largest_chunk(x, p) + 1),
    "partition_activations": lambda x, p: (False, True),
    "sequence_parallel": lambda x, p: (False, True),
}


def enumerate_layouts(problem: Problem) -> list[Layout]:
    layouts = _listed(problem) or _allowed_by_knobs(problem)
    baseline = baseline_of(problem)
    if baseline and not _is_listed(baseline, problem):
        layouts.append(baseline)
    return layouts


def _listed(problem: Problem) -> list[Layout]:
    layouts = (_runnable(named, problem, "layouts") for named in problem.spec.layouts)
    return list({layout.effective(): layout for layout in layouts}.values())


def _allowed_by_knobs(problem: Problem) -> list[Layout]:
    """Sets one knob at a time, and applies each rule as soon as its knobs are set."""
    own = [
        [(name, v) for v in dict.fromkeys(values)]
        for name, values in problem.spec.own_knobs.items()
    ]
    layouts = [Layout(own=each) for each in islice(product(*own), MAX_LAYOUTS + 1)]
    earlier_rules: list[str] = []
    for knob in KNOBS:
        layouts, refused = _extend(layouts, knob, problem)
        if not layouts:
            raise InputError(_why_empty(problem, refused, earlier_rules))
        earlier_rules += [rule.name for rule in refused]
    return layouts


def baseline_of(problem: Problem) -> Layout | None:
    """The user's present layout. It need not be among the knobs' values, but must be valid."""
    named = problem.spec.baseline
    return _runnable(named, problem, "baseline") if named else None


def _runnable(named: Baseline, problem: Problem, field: str) -> Layout:
    spec, layout = problem.spec, completed(named, problem)
    broken = broken_rules(layout, problem)
    if layout.gbs not in spec.gbs:
        broken.append(f"its gbs {layout.gbs} is not the spec's, so speeds would not compare.")
    broken += [f"{name} is not under own_knobs." for name in named.own.keys() - spec.own_knobs]
    if broken:
        heading = f"{spec.name}: {field}: {layout} cannot run on {problem.gpus} GPUs."
        raise InputError("\n  ".join([f"{heading} Change or remove it.", *broken]))
    return layout


def completed(named: Baseline, problem: Problem) -> Layout:
    derived: dict[str, Any] = {
        "dp": named.dp or max(1, problem.gpus // (named.mp * named.pp * named.cp)),
        "gbs": named.gbs or problem.spec.gbs[0],
        "own": tuple(
            (k, named.own.get(k, values[0])) for k, values in problem.spec.own_knobs.items()
        ),
    }
    return Layout(**named.model_dump() | derived)


def broken_rules(layout: Layout, problem: Problem) -> list[str]:
    """In the order of the knobs, so that a cause comes before what follows from it."""
    rules = sorted(problem.rules, key=lambda rule: KNOBS.index(rule.knob))
    return [rule.explain(layout, problem) for rule in rules if not rule.holds(layout, problem)]


def is_in_space(layout: Layout, problem: Problem) -> bool:
    baseline = baseline_of(problem)
    is_baseline = baseline is not None and baseline.effective() == layout.effective()
    return is_baseline or _is_listed(layout, problem)


def _is_listed(layout: Layout, problem: Problem) -> bool:
    if problem.spec.layouts:
        return any(
            completed(x, problem).effective() == layout.effective() for x in problem.spec.layouts
        )
    own, values = problem.spec.own_knobs, dict(layout.own)
    if values.keys() != own.keys() or any(values[name] not in own[name] for name in own):
        return False
    for knob in KNOBS:
        allowed = _allowed(problem.spec, knob)
        if allowed and getattr(layout, knob) not in allowed and not layout.is_moot(knob):
            return False
    return all(rule.holds(layout, problem) for rule in problem.rules)


def _allowed(spec: Spec, knob: str) -> list[Any]:
    """The spec's values in rising order; empty for a free knob."""
    values = set((spec.gbs if knob == "gbs" else getattr(spec.knobs, knob, None)) or ())
    return sorted(values, key=_RECOMPUTE.index) if knob == "recompute" else sorted(values)


def _extend(
    layouts: Sequence[Layout], knob: str, problem: Problem
) -> tuple[list[Layout], dict[Rule, Layout]]:
    """Each layout with each value of `knob`; and for each rule that refused any, the first."""
    allowed = _allowed(problem.spec, knob)
    rules = [rule for rule in problem.rules if rule.knob == knob]
    extended: list[Layout] = []
    refused: dict[Rule, Layout] = {}
    tried = 0
    for partial in layouts:
        values = allowed or _FREE[knob](partial, problem)
        # A moot knob takes its lowest allowed value: a pin is kept, and nothing is listed twice.
        values = values[:1] if partial.is_moot(knob) else values
        tried += len(values)
        if tried > MAX_LAYOUTS:
            raise InputError(
                f"{problem.spec.name} has over {MAX_LAYOUTS:,} layouts on {problem.gpus} GPUs. "
                "List fewer values under `knobs`: mbs, interleave and recompute_layers add most."
            )
        for value in values:
            layout = partial if getattr(partial, knob) == value else partial.with_knob(knob, value)
            broken = [rule for rule in rules if not rule.holds(layout, problem)]
            for rule in broken:
                refused.setdefault(rule, layout)
            if not broken:
                extended.append(layout)
    return extended, refused


def _why_empty(problem: Problem, refused: dict[Rule, Layout], earlier_rules: list[str]) -> str:
    lines = [
        f"{problem.spec.name} has no valid layout on {problem.gpus} GPUs. These rules emptied it:",
        *(f"  {rule.explain(layout, problem)}" for rule, layout in refused.items()),
    ]
    if earlier_rules:
        lines.append(f"Before them, other layouts fell to: {', '.join(earlier_rules)}.")
    return "\n".join(lines)
