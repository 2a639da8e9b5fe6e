"""Holds knobs at the user's own values: for `--only`, and so that their checkpoint loads."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from tuner.adapters.registry import problem_of, trainer_of
from tuner.errors import InputError, suggest
from tuner.knobs.knob import Knob
from tuner.knobs.layout import CP, DP, EP, GBS, INTERLEAVE, MP, PP, SYNONYMS, ZERO, Layout
from tuner.knobs.switches import OVERLAP_GRAD_REDUCE
from tuner.space.enumeration import completed
from tuner.spec.schema import Spec
from tuner.spec.units import counted

_SPLITS = (MP, PP, CP, DP, EP, INTERLEAVE, ZERO, OVERLAP_GRAD_REDUCE)  # each needs a second GPU


def only(spec: Spec, gpus: int, names: Sequence[str]) -> Spec:
    """The spec with every knob but those named held at the baseline's value. dp follows."""
    knobs = {knob.name: knob for knob in problem_of(spec, gpus, gpus).knobs}
    wanted = _among(knobs, names, "--only")
    others = (k for k in knobs.values() if k.name not in wanted and k not in (DP, GBS))
    return _pinned(spec, others, _users_layout(spec, gpus, "--only"))


def allowing(spec: Spec, gpus: int, names: Sequence[str]) -> Spec:
    """The spec with these knobs, too, allowed to change the job."""
    if not (words := [word for name in (*spec.allow, *names) for word in name.split(",")]):
        return spec
    problem = problem_of(spec, gpus, gpus)
    allowed = sorted(_among([knob.name for knob in problem.knobs], words, "--allow"))
    # A switch that is lossy, or unsafe in this job, is pinned off. A lever must be possible.
    opened = {
        k.name: k.values
        for k in problem.trainers_knobs
        if k.name in allowed and k.level == "switch" and getattr(spec.knobs, k.name) == (False,)
        if k.name in spec.command.offered or not k.cures
    }
    changes = {"allow": tuple(allowed), "knobs": spec.knobs.model_copy(update=opened)}
    return spec.model_copy(update=changes)


def _among(knobs: Collection[str], names: Sequence[str], option: str) -> set[str]:
    """The knobs that the user has named, under any of their names."""
    plain = (name.strip().lower().replace("-", "_") for name in names)
    wanted = {SYNONYMS.get(name, name) for name in plain}
    for name in wanted - {*knobs}:
        raise InputError(f"{option}: {name!r} is no knob. {suggest(name, knobs)}")
    return wanted


def keeping_checkpoints(spec: Spec, gpus: int) -> Spec:
    """The spec with the knobs held whose change would keep the user's checkpoint from loading."""
    own, knobs = _users_layout(spec, gpus, "--keep-checkpoints"), trainer_of(spec).resuming(spec)
    ranks = spec.command.sizes.get("ranks", gpus)
    if DP in knobs and ranks != gpus:
        raise InputError(
            f"--keep-checkpoints: the command has {counted(ranks, 'rank')}, and on {gpus} "
            f"{knobs[DP]}. "
            f"Give --gpus {ranks}."
        )
    return _pinned(spec, (knob for knob in knobs if hasattr(spec.knobs, knob.name)), own)


def on_resuming(spec: Spec, gpus: int, layout: Layout | None = None) -> list[str]:
    """Says which changes would keep the user's checkpoint from loading, and what helps.

    These are the changes that `layout` makes, or without one those that the spec allows.
    """
    if not (present := spec.command.present):
        return []
    problem, by_reason = problem_of(spec, gpus, gpus), defaultdict(list)
    ranks, split = spec.command.sizes.get("ranks", gpus), present.mp * present.pp * present.cp
    own = completed(present, problem).with_value(DP, ranks // split)
    bound = [knob for knob in trainer_of(spec).knobs(spec) if knob in problem.knobs]
    for knob, reason in trainer_of(spec).resuming(spec).items():
        if layout:
            differs = layout.effective()[knob] != own.effective()[knob]
        elif gpus == 1 and knob in _SPLITS:
            differs = own[knob] != knob.default
        else:
            differs = knob in bound and _may_change(spec, knob, own, bound, ranks != gpus)
        if differs:
            by_reason[reason].append(knob.name)
    found = [
        f"A checkpoint of your layout does not load under {'this' if layout else 'another'} "
        f"{', '.join(names)}: {reason}"
        for reason, names in by_reason.items()
    ]
    if found and not layout:
        found.append("--keep-checkpoints searches only layouts that load it")
    return found


def _may_change(
    spec: Spec, knob: Knob, own: Layout, bound: Collection[Knob], is_moved: bool
) -> bool:
    """True if the spec lets the knob leave the user's value. `is_moved` is for other GPU counts."""
    if knob is DP and not getattr(spec.knobs, DP.name):
        sizes = (each for each in bound if each.name in ("mp", "pp", "cp"))
        return is_moved or any(_may_change(spec, size, own, bound, is_moved) for size in sizes)
    is_idle = knob.name == "ep" and spec.model is not None and spec.model.experts == 1
    value = spec.command.switches.get(knob.name, own[knob])
    return not is_idle and getattr(spec.knobs, knob.name) != (value,)


def _users_layout(spec: Spec, gpus: int, flag: str) -> Layout:
    named = spec.baseline or spec.command.present
    if not named:
        raise InputError(
            f"{flag}: there is no layout of yours to keep to. Set `baseline` in a spec."
        )
    if spec.layouts:
        raise InputError(f"{flag}: the spec lists its `layouts`. Remove one of the two.")
    return completed(named, problem_of(spec, gpus, gpus))


def _pinned(spec: Spec, knobs: Iterable[Knob], layout: Layout) -> Spec:
    # A switch that is idle in the user's layout keeps their value in the others.
    values = {knob.name: (spec.command.switches.get(knob.name, layout[knob]),) for knob in knobs}
    own = {name: values.pop(name, allowed) for name, allowed in spec.own_knobs.items()}
    return spec.model_copy(update={"knobs": spec.knobs.model_copy(update=values), "own_knobs": own})
