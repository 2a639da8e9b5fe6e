"""`tuner.plan`: layouts ranked by the cost models, with no device."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tuner.adapters.registry import problem_of
from tuner.adapters.specs import cautions, sketched_spec
from tuner.api.loading import keeping_variables, pinned, scope_of, spec_of
from tuner.api.options import PlanOptions, shown_by
from tuner.cost.cases import setting_of_spec
from tuner.cost.plan import Plan as Ranked
from tuner.errors import InputError, Notify, TuneError
from tuner.space.enumeration import as_planned, broken_rules
from tuner.space.naming import parse_layout
from tuner.spec.job import Request, node_size
from tuner.spec.profile import Profile, load_profile
from tuner.spec.schema import Spec
from tuner.spec.units import counted
from tuner.study.judging import judged


@dataclass(frozen=True)
class Prediction:
    """What the cost models expect of a layout. Nothing here was measured."""

    gpus: int
    layout: dict[str, Any]
    step_s: float
    tokens_per_s: float
    mem_alloc_mib: float | None
    fits: bool
    source: str = "predicted"  # or "rehearsed", for the memory


class Plan:
    """A job's layouts on each count of GPUs, as the cost models rank them.

    It has none where they do not know the job's work.
    """

    def __init__(self, spec: Spec, by_count: Mapping[int, Ranked | None]) -> None:
        self.spec, self.by_count = spec, by_count  # None where no layout is valid

    def __repr__(self) -> str:
        return f"<Plan of {self.spec.name}: {self.best}>"

    @cached_property
    def layouts(self) -> list[Prediction]:
        """Every valid layout: by the count of GPUs, then those that fit, fastest first."""
        plans = ((gpus, each) for gpus, each in self.by_count.items() if each)
        return [Prediction(gpus, **row) for gpus, each in plans for row in rows_of(each)]

    @property
    def best(self) -> Prediction | None:
        """The fastest layout on the fewest GPUs that the job should fit on, if there are any."""
        plans = ((gpus, each) for gpus, each in self.by_count.items() if each and each.fitting)
        return next((Prediction(gpus, **rows_of(each, 1)[0]) for gpus, each in plans), None)

    def as_dict(self) -> dict[str, Any]:
        """What `tune plan --json` prints: all layouts of a lone count, or else each one's best."""
        if unmodelled := self.spec.command.unmodelled:
            return {"source": "none", "layouts": [], "unmodelled": list(unmodelled)}
        if len(self.by_count) == 1 and (only := next(iter(self.by_count.values()))):
            return {"source": "predicted", "layouts": rows_of(only), "backing": vars(only.backing)}
        rows = [
            {"gpus": gpus, "fitting": each.fitting if each else 0}
            | {"best": rows_of(each, 1)[0] if each and each.fitting else None}
            for gpus, each in self.by_count.items()
        ]
        return {"source": "predicted", "fewest_gpus": self.best and self.best.gpus, "plans": rows}


def plan(
    spec: str | os.PathLike[str] | None = None,
    *,
    command: str | Sequence[object] | None = None,
    gpus: int | str | Sequence[int],
    hardware: str | os.PathLike[str],
    progress: Notify | bool | None = None,
    **options: Any,
) -> Plan:
    """Ranks layouts as `tune plan` does, whose other options it takes as keywords."""
    asked = PlanOptions(spec=spec, command=command, gpus=gpus, hardware=hardware, **options)
    with keeping_variables():
        return plan_of(asked, shown_by(progress))


def plan_of(options: PlanOptions, notify: Notify) -> Plan:
    """Plans on each count of GPUs. Among several, one with no valid layout is only reported."""
    counts, profile = options.gpus, load_profile(options.hardware)
    spec = _spec_to_plan(options, profile, notify)
    named = None if options.layout is None else parse_layout(options.layout, problem_of(spec, 1, 1))
    for notice in cautions(spec, counts[0]):
        notify(notice)
    if spec.command.unmodelled:
        return Plan(spec, {})
    if spec.model is None:
        raise InputError(f"{spec.name}: the cost models need the model's shape, under `model`.")

    def plan_on(gpus: int) -> Ranked:
        asked = options.gpus_per_node and min(options.gpus_per_node, gpus)
        per_node = node_size(gpus, asked, profile.gpus_per_node)
        problem = problem_of(spec, gpus, per_node)
        setting = setting_of_spec(spec, profile, per_node, options.memory)
        assert setting is not None
        setting = replace(setting, trainer=options.trainer or setting.trainer)
        if not (chosen := named and as_planned(named, problem)):
            return Ranked.with_switches(problem, setting)
        if broken := broken_rules(chosen, problem):
            heading = f"{chosen} is not valid on {counted(gpus, 'GPU')}:"
            raise TuneError("\n  ".join([heading, *broken]))
        return Ranked.of(problem, setting, [chosen])

    if len(counts) == 1:
        per_node = options.gpus_per_node and min(options.gpus_per_node, counts[0])
        request = Request(spec=spec, gpus=counts[0], gpus_per_node=per_node)
        spec = judged(request, notify).spec
        ranked = plan_on(counts[0])
        if options.rehearse:
            from tuner.rehearsal.planning import rehearsed_plan  # it is slow to import

            ranked = rehearsed_plan(ranked, options.rehearse, notify)
        return Plan(spec, {counts[0]: ranked})
    spec, plans = spec.model_copy(update={"baseline": None}), dict[int, Ranked | None]()
    for count in counts:
        try:
            plans[count] = plan_on(count)
        except TuneError as error:
            notify(str(error))
            plans[count] = None
    return Plan(spec, plans)


def _spec_to_plan(options: PlanOptions, profile: Profile, notify: Notify) -> Spec:
    """The job's own spec, or a sketch of how a trainer would run a bare model."""
    gpus, kind = options.gpus[0], options.trainer
    if kind and (options.command or not options.spec):
        raise InputError("--trainer: takes a preset, a spec or a model, and no command after `--`.")
    if options.rehearse and len(options.gpus) > 1:
        raise InputError("--rehearse: give --gpus one count.")
    sketch, scope = None, scope_of(options, profile.kind)
    if options.spec and not options.command:
        sketch = sketched_spec(kind, options.spec, gpus, options.gbs, options.seq, scope)
    if sketch is None:
        return spec_of(options, gpus, profile.kind, notify)
    if not kind:
        notify("The built-in trainer cannot train this model, so this plans for megatron-lm")
    if options.rehearse:
        raise InputError("--rehearse: this plan has no command to run. Give yours after `--`.")
    return pinned(sketch, options, gpus)


def rows_of(ranked: Ranked, top: int | None = None) -> list[dict[str, Any]]:
    """The predictions for the first `top` layouts, or for all."""
    forecast = ranked.forecast.take(slice(top))
    columns = {
        "layout": [layout.as_dict() for layout in ranked.layouts[:top]],
        "step_s": forecast.step_s.tolist(),
        "tokens_per_s": (forecast.tokens / forecast.step_s).tolist(),
        "mem_alloc_mib": forecast.tensors.total.tolist(),
        "fits": forecast.fits.tolist(),
    }
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    for layout, row in zip(ranked.layouts if ranked.rehearsals else (), rows, strict=False):
        row["source"] = "predicted"
        if found := ranked.rehearsals.get(layout):
            row |= {"source": "rehearsed", "mem_alloc_mib": found.mem_alloc_mib}
    return rows
