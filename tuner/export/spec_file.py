"""A spec as the YAML that a user edits."""

from typing import Any

import yaml

from tuner.knobs.layout import CORE
from tuner.space.enumeration import enumerate_layouts
from tuner.spec.schema import Spec
from tuner.trainers.registry import problem_of

# From the command, at each load.
_READ_AGAIN = {"present", "features", "sizes", "deepspeed_json", "fsdp_json", "resolved", "notices"}
_READ_AGAIN |= {"config_digest", "rejected", "captured", "captured_from"}


def to_yaml(spec: Spec, gpus: int) -> str:
    """The spec as YAML, with the knobs that are pinned or that vary on `gpus` GPUs."""
    leave_out: dict[str, Any] = {}
    if spec.trainer:
        leave_out = {"trainer": _READ_AGAIN, "trial": {"shorten"}}
        if spec.baseline == spec.trainer.present:
            leave_out["baseline"] = True
    content = spec.model_dump(mode="json", exclude_defaults=True, exclude=leave_out)
    if spec.trainer and not content["trainer"].get("launcher"):
        content["trainer"].pop("launcher", None)
    problem = problem_of(spec, gpus, gpus)
    layouts, knobs = enumerate_layouts(problem), {knob.name: knob for knob in problem.knobs}
    if spec.model and spec.model.arch == "vit":
        del content["model"]["seq"]  # it follows from the image
    content["knobs"] = {
        knob: "free" if allowed is None else list(allowed)
        for knob, allowed in spec.knobs
        if len({layout[knobs[knob]] for layout in layouts}) > 1 or len(allowed or ()) == 1
        if knobs[knob] in CORE or knobs[knob].is_searched or allowed != (knobs[knob].default,)
    }
    content = {"version": spec.version} | {k: v for k, v in content.items() if v != {}}
    content["budget"] = {"trials": spec.budget.trials} | content.get("budget", {})
    heading = "# Pin a knob, list values, or write `free`. docs/specs.md has every key.\n"
    if spec.trainer and spec.trainer.present:
        heading += "# The baseline is the command's own layout.\n"
    body = yaml.safe_dump(
        content, sort_keys=False, default_flow_style=None, allow_unicode=True, width=100
    )
    return heading + body
