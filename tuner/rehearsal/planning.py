"""`tune plan --rehearse`: the likeliest layouts rehearsed on this machine, and ranked again."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import psutil

from tuner.adapters.registry import trainer_of
from tuner.command.hiding import referenced_secrets
from tuner.cost.forecast import Forecast
from tuner.cost.memory.peak import Tensors
from tuner.cost.plan import Plan
from tuner.dispatch.gang import LocalGang
from tuner.dispatch.node.gpus import offered_gpus, visible_gpus
from tuner.dispatch.survey import survey
from tuner.errors import InputError, Notify, TuneError
from tuner.knobs.layout import Layout
from tuner.rehearsal.launches import rehearsing, why_not
from tuner.rehearsal.running import rehearse
from tuner.search.sampling.memory_posterior import MemoryPosterior
from tuner.search.sampling.rehearsed import Rehearsed
from tuner.spec.job import Hardware, Job, Request
from tuner.spec.schema import Spec
from tuner.store.rehearsals import Rehearsal

_HOST_MARGIN = 1.5  # on a CPU rank's predicted memory, so that this machine never runs out
_SAME_SIZE = 0.99  # of the planned device's memory; drivers report a little more or less


def rehearsed_plan(plan: Plan, count: int, notify: Notify) -> Plan:
    """Rehearses the plan's `count` likeliest layouts, and ranks all by what that shows."""
    spec, profile = plan.problem.spec, plan.setting.profile
    if reason := why_not(spec):
        raise InputError(f"--rehearse: {reason}. Plan without it.")
    if missing := ", ".join(name for name in referenced_secrets(spec) if name not in os.environ):
        raise InputError(f"--rehearse: the trainer needs secrets. Set {missing}.")
    places = _likeliest(plan, count, notify)
    layouts = [plan.layouts[place] for place in places]
    gpus = _free_gpus(spec) if profile.kind == "cuda" else []
    at_once = len(gpus) or _cpu_slots(float(plan.forecast.needed_mib[places].max()))
    request = Request(spec=spec, gpus=plan.problem.gpus, device=profile.kind)
    with LocalGang(gpus) as gang:
        found = survey(gang, trainer_of(spec), request).hardware
        job = Job.of(request, _hardware(plan, found))
        notify(f"Rehearsing {len(layouts)} of the layouts on {found.name}, {at_once} at a time")
        gang.ranks_per_node = at_once
        rehearsals = rehearse(job, layouts, gang)
    rehearsals = [_on_the_planned_device(each, plan, found) for each in rehearsals]
    for each in rehearsals:
        notify(f"  {each.layout}: {each}")
    if all(each.outcome == "failed" for each in rehearsals):
        raise TuneError("no rehearsal ran. Fix the cause above, or plan without --rehearse.")
    if not rehearsing(spec).is_trusted:
        notify("This trainer's rehearsals have not been checked on a GPU, so they change no rank")
    return ranked_again(plan, rehearsals)


def ranked_again(plan: Plan, rehearsals: Sequence[Rehearsal]) -> Plan:
    """The plan with the rehearsed peaks, and with the others' memory corrected by them."""
    places = {layout: place for place, layout in enumerate(plan.layouts)}
    usable = {each.layout: each for each in rehearsals if each.outcome != "failed"}

    def forecast_of(layouts: Sequence[Layout]) -> Forecast:
        return plan.forecast.take(np.array([places[layout] for layout in layouts]))

    forecast = plan.forecast
    if shown := Rehearsed.of([each for each in usable.values() if each.is_trusted], forecast_of):
        posterior = MemoryPosterior.after(shown.memory.take(slice(0)), forecast.doubt[0], shown)
        peak_mib, needed_mib = posterior.expected_mib(forecast)
        for each, own_mib in zip(shown.rehearsals, shown.needed_mib, strict=True):
            place = places[each.layout]
            if each.mem_alloc_mib:
                peak_mib[place], needed_mib[place] = each.mem_alloc_mib, own_mib
            else:
                needed_mib[place] = max(needed_mib[place], forecast.limit_mib[place] + 1)
        factor = peak_mib / forecast.tensors.total
        tensors = Tensors(*(factor * part for _, part in forecast.tensors.items()))
        forecast = replace(forecast, tensors=tensors, slack_mib=needed_mib - peak_mib)
    return replace(plan.with_forecast(forecast), rehearsals=usable)


def _likeliest(plan: Plan, count: int, notify: Notify) -> list[int]:
    """The places of the fastest layouts that should fit, and then of those nearest to fitting."""
    forecast, spec = plan.forecast, plan.problem.spec
    excess = np.maximum(1, forecast.needed_mib / forecast.limit_mib)
    chosen, reasons = list[int](), list[str]()
    for place in np.argsort(excess, kind="stable").tolist():
        if reason := rehearsing(spec).why_not(plan.layouts[place]):
            reasons.append(reason)
        elif len(chosen := [*chosen, place]) == count:
            break
    if not chosen:
        raise InputError(f"--rehearse: {reasons[0]}. Choose another layout, or plan without it.")
    if reasons:
        notify(f"{len(reasons):,} of the likeliest layouts cannot be rehearsed: {reasons[0]}")
    return chosen


def _free_gpus(spec: Spec) -> list[str]:
    """This machine's GPUs that nothing else is using."""
    gpus = visible_gpus(",".join(offered_gpus(spec.gpu_ids)))
    if not gpus:
        raise InputError(
            "--rehearse: this machine has no GPU. Run it on one that has, or give --hardware cpu."
        )
    occupants = {gpu.name: gpu.occupant(spec.trial.gpu_in_use) for gpu in gpus}
    if all(occupants.values()):
        raise InputError(
            f"--rehearse: {occupants[gpus[0].name]}, and no GPU here is free. "
            "End that process, or raise trial.gpu_in_use."
        )
    return [name for name, occupant in occupants.items() if not occupant]


def _cpu_slots(needed_mib: float) -> int:
    """How many CPU ranks of this size can run here at once."""
    free_mib = psutil.virtual_memory().available / 2**20
    if not (room := int(free_mib / (_HOST_MARGIN * needed_mib))):
        raise InputError(
            f"--rehearse: a rank should need {needed_mib / 1024:,.1f} GiB, too much for the "
            f"{free_mib / 1024:,.1f} that are free here. Plan for more devices or under --memory, "
            "or use a smaller model."
        )
    return min(room, len(os.sched_getaffinity(0)))


def _hardware(plan: Plan, found: Hardware) -> Hardware:
    """The planned nodes, with the software that is installed here."""
    spec, profile = plan.problem.spec, plan.setting.profile
    if trainer_of(spec).needs_probe(spec) and not found.has_probe:
        raise InputError(
            "--rehearse: tune's probe does not load in the trainer's Python. Let PYTHONPATH and "
            "the temporary folder through to it, and drop `python -I` or `-E`."
        )
    planned = {
        "memory_mib": profile.memory,
        "gpus_per_node": plan.problem.gpus_per_node,
        "default_precision": profile.precision,
        "profile": profile,
        "context_mib": 0,
        "cores": None,
    }
    return found.model_copy(update=planned)


def _on_the_planned_device(rehearsal: Rehearsal, plan: Plan, found: Hardware) -> Rehearsal:
    """Running out of memory says nothing about a device that is larger than the one at hand."""
    setting = plan.setting
    planned_mib = min(setting.profile.memory or np.inf, setting.cap_mib or np.inf)
    if rehearsal.outcome != "oom" or (found.memory_mib or 0) >= _SAME_SIZE * planned_mib:
        return rehearsal
    cause = f"it does not fit this {found.name}, which is smaller than {setting.profile.name}"
    return rehearsal.model_copy(update={"outcome": "failed", "cause": cause})
