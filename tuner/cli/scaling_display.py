"""Plans for several counts of GPUs: how few will do, and what more would buy."""

import json
from collections.abc import Mapping

from tuner.cli.output import console, seconds, table
from tuner.cli.plan_display import layout_rows
from tuner.predict.plan import Plan
from tuner.records import rate
from tuner.spec.schema import Spec

Plans = Mapping[int, Plan | None]  # None where no layout is valid


def scaling_to_json(plans: Plans) -> str:
    rows = [
        {"gpus": gpus, "fitting": plan.fitting if plan else 0}
        | {"best": layout_rows(plan, 1)[0] if plan and plan.fitting else None}
        for gpus, plan in plans.items()
    ]
    return json.dumps({"source": "predicted", "fewest_gpus": _fewest(plans), "plans": rows})


def show_scaling(plans: Plans, spec: Spec) -> None:
    headings = ("GPUs", "layout", "step s", f"{spec.unit}/s", "speed-up", "of the ideal")
    listed, before = table(*headings, title="Predicted, each against the row above"), None
    for gpus, plan in plans.items():
        if not (plan and plan.fitting):
            listed.add_row(str(gpus), "nothing fits" if plan else "no layout is valid")
            continue
        step_s = plan.forecast.step_s[0]
        speed, gains = plan.forecast.tokens[0] / step_s, list[str]()
        if before:
            gain = speed / before[1]
            gains = [f"{gain:.2f}x", f"{gain * before[0] / gpus:.0%}"]
        listed.add_row(str(gpus), str(plan.layouts[0]), seconds(step_s), rate(speed), *gains)
        before = gpus, speed
    out, fewest = console(), _fewest(plans)
    out.print(listed, soft_wrap=False)
    out.print(f"Of these counts, the fewest that {spec.name} should fit on: {fewest or 'none'}.")


def _fewest(plans: Plans) -> int | None:
    return next((gpus for gpus, plan in plans.items() if plan and plan.fitting), None)
