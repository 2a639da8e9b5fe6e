"""Plans for one count of GPUs or for several, for people to read."""

from itertools import zip_longest

import numpy as np

from tuner.api import planning
from tuner.cli.display.console import say, seconds, show_table
from tuner.cost.memory.peak import context_mib
from tuner.cost.plan import USUAL_TRIALS, Plan
from tuner.knobs.layout import Layout
from tuner.records import rate
from tuner.space.enumeration import broken_rules, completed
from tuner.space.switching import Switches
from tuner.spec.schema import BUILT_IN
from tuner.spec.units import counted

_WAYS_TO_SHRINK = {
    "weights": "more mp or pp, or ZeRO 3",
    "gradients": "more mp or pp, or ZeRO 2",
    "optimizer": "more mp or pp, or ZeRO with dp above 1",
    "activations": "a smaller mbs, recomputation, or more mp",
    "logits": "a smaller mbs, or more mp",
    "buffers": "more mp or pp",
}


def trainer_name(kind: str) -> str:
    """Names a trainer in a sentence, where the built-in one's `trials` would be misread."""
    return "the built-in trainer" if kind == BUILT_IN else kind


def show_plan(plan: Plan, top: int) -> None:
    """Prints the `top` fastest layouts that should fit, and what a search would cost."""
    forecast, problem = plan.forecast, plan.problem
    say(
        f"{problem.spec.name} at length {plan.setting.model.seq} in {plan.setting.precision} "
        f"on {problem.gpus} x {plan.setting.profile.name}, {problem.gpus_per_node} to a node: "
        f"{counted(len(plan.layouts), 'valid layout')}, of which {plan.fitting:,} should fit."
    )
    if not plan.fitting:
        say("Use more devices, or allow knobs that save memory. This one comes nearest:")
        show_layout(plan, int(np.argmin(forecast.needed_mib / forecast.limit_mib)))
        _show_the_users_layout(plan)
        return
    shown = plan.layouts[: min(top, plan.fitting)]
    switches = {knob.name for knob in Switches(problem).knobs if len(shown) > 1}
    shared = [p for p in shown[0].own if p[0] in switches and all(p in x.own for x in shown)]
    rows = []
    for place, whole in enumerate(shown):
        layout = whole.with_own(tuple(pair for pair in whole.own if pair not in shared))
        step_s = forecast.step_s[place]
        speed = f"{forecast.tokens[place] / step_s:,.0f}"
        peak = f"{forecast.tensors.total[place]:,.0f}"
        if (found := plan.rehearsals.get(whole)) and found.mem_alloc_mib:
            peak = f"{found.mem_alloc_mib:,.0f} rehearsed"
        rows.append([place + 1, layout, seconds(step_s), speed, peak])
    show_table(
        ("rank", "layout", "step s", f"{problem.spec.unit}/s", "peak MiB"), rows, "Predicted"
    )
    if shared:
        words = str(Layout().with_own(tuple(shared))).removeprefix(str(Layout()))
        say(f"Each of them also has:{words}")
    show_layout(plan)
    headroom = problem.spec.headroom
    if place := int((forecast.needed_mib <= (1 - headroom) * forecast.limit_mib).argmax()):
        say(
            f"A search keeps {headroom:.0%} of `headroom`. The first with that is rank "
            f"{place + 1}, {plan.layouts[place]}."
        )
    _show_the_users_layout(plan)
    if plan.setting.model.layer.routers:
        say("This assumes that every expert gets the same number of tokens.")
    usual, most = plan.cost(USUAL_TRIALS), plan.cost(problem.spec.budget.trials)
    say(f"A search should take about {usual}.")
    if most.trials > usual.trials:
        say(f"With the whole budget, {most}.")


def show_layout(plan: Plan, place: int = 0) -> None:
    """Prints where the time and memory of the layout at `place` go, and whether it fits."""
    one = plan.forecast.take(slice(place, place + 1))
    step_s, needed_mib, limit_mib = one.step_s[0], one.needed_mib[0], one.limit_mib[0]
    times = [(part[0], name) for name, part in one.timing.items() if part[0] > step_s / 2000]
    held = {name: part[0] for name, part in one.tensors.items()}
    context = context_mib(plan.setting, one.knobs)[0]
    memory = held | {"allocator": one.slack_mib[0], "context": context}
    say(f"{plan.layouts[place]}: predicted {seconds(step_s)} s a step", style="bold")
    time_cells = [
        [name.replace("_", " "), seconds(s), f"{s / step_s:.0%}"] for s, name in sorted(times)[::-1]
    ]
    memory_cells = [[name, f"{mib:,.0f}"] for name, mib in memory.items()]
    pairs = zip_longest(time_cells, memory_cells)
    rows = [[*(time or [""] * 3), "", *(size or ())] for time, size in pairs]
    show_table(("time", "s", "share", "", "memory at the peak", "MiB"), rows)
    say(_on_the_range(plan, step_s))
    if found := plan.rehearsals.get(plan.layouts[place]):
        say(f"Rehearsed: {found}. Its parts, and its time, are predicted.")
    if not held["activations"]:
        say("The peak comes as gradients are reduced or applied, when no activation is left.")
    if np.isinf(limit_mib):
        return
    need = f"it needs {needed_mib:,.0f} MiB of the {limit_mib:,.0f} that its allocator can have"
    largest = max(held, key=held.__getitem__)
    if one.fits[0]:
        say(f"It should fit: {need}.")
    else:
        say(
            f"It does not fit: {need}. The largest part is {largest}; "
            f"{_WAYS_TO_SHRINK[largest]} shrinks it."
        )


def _on_the_range(plan: Plan, step_s: float) -> str:
    """Says how far a step time may be off, and how many published runs are like this job."""
    backing, setting = plan.backing, plan.setting
    kind = "with experts" if setting.model.layer.routers else "of dense models"
    is_backed = backing.runs_on_gpu and not setting.model.is_rough
    return (
        f"Expect {seconds(step_s * backing.low)} to {seconds(step_s * backing.high)} s, as for 80% "
        f"of published runs {kind}. Of those, {backing.runs_of_trainer:,} are of "
        f"{trainer_name(setting.trainer)}, {backing.runs_on_gpu:,} on {setting.profile.name}, and "
        f"{backing.runs:,} both{'.' if is_backed else '. This job may well be further off.'}"
    )


def _show_the_users_layout(plan: Plan) -> None:
    """Says where the user's own layout stands, if they have one, and why it is not the first."""
    problem, first = plan.problem, plan.forecast
    named = problem.spec.baseline or problem.spec.command.present
    if not named:
        return
    layout = completed(named, problem)
    if broken := broken_rules(layout, problem):
        say(f"Your own layout, {layout}, is passed over, by {broken[0]}")
        return
    own = Plan.of(problem, plan.setting, [layout]).forecast
    speeds = [(each.tokens / each.step_s)[0] for each in (first, own)]
    start = f"Your own layout, {layout}, should take {seconds(own.step_s[0])} s a step."
    if not own.fits[0]:
        say(
            f"{start} It is passed over as too large: it needs {own.needed_mib[0]:,.0f} MiB of "
            f"{own.limit_mib[0]:,.0f}. If it runs, the models overstate your memory, and faster "
            "layouts may fit too. A search measures it first."
        )
    elif layout.effective() == plan.layouts[0].effective():
        say(f"{start} It is rank 1.")
    else:
        theirs = dict(first.timing.items())
        losses = {name: part[0] - theirs[name][0] for name, part in own.timing.items()}
        worst = max(losses, key=losses.__getitem__)
        say(
            f"{start} Rank 1 has {speeds[0] / speeds[1]:.2f}x its speed, mostly as it spends "
            f"{seconds(max(0, losses[worst]))} s less on {worst.replace('_', ' ')}."
        )


def show_scaling(planned: planning.Plan) -> None:
    """Prints the best layout for each count of GPUs, and the speed-up between counts."""
    spec, rows, before = planned.spec, list[list[object]](), None
    for gpus, plan in planned.by_count.items():
        if not (plan and plan.fitting):
            rows.append([gpus, "nothing fits" if plan else "no layout is valid"])
            continue
        step_s = plan.forecast.step_s[0]
        speed = plan.forecast.tokens[0] / step_s
        rows.append([gpus, plan.layouts[0], seconds(step_s), rate(speed)])
        if before:
            gain = speed / before[1]
            rows[-1] += [f"{gain:.2f}x", f"{gain * before[0] / gpus:.0%}"]
        before = gpus, speed
    headings = ("GPUs", "layout", "step s", f"{spec.unit}/s", "speed-up", "of the ideal")
    show_table(headings, rows, "Predicted, each against the row above")
    fewest = planned.best.gpus if planned.best else "none"
    say(f"Of these counts, the fewest that {spec.name} should fit on: {fewest}.")
