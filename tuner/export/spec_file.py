"""A spec as the YAML that a user edits."""

import textwrap
from collections.abc import Sequence
from typing import Any

import yaml

from tuner.adapters.registry import problem_of, trainer_named
from tuner.errors import InputError
from tuner.knobs.knob import Knob, Value
from tuner.knobs.layout import CORE
from tuner.space.enumeration import enumerate_layouts
from tuner.spec.schema import UNWATCHED, Spec

# From the command, at each load.
_READ_AGAIN = {"present", "features", "sizes", "deepspeed_json", "fsdp_json", "resolved", "notices"}
_READ_AGAIN |= {"config_digest", "rejected", "captured", "captured_from", "switches", "offered"}
_READ_AGAIN |= {"sandbox", "settings", "watched", "unmodelled"}


def to_yaml(spec: Spec, gpus: int) -> str:
    """The spec as YAML, with the knobs that are pinned or that vary on `gpus` GPUs."""
    if UNWATCHED in spec.command.features:
        raise InputError(
            "a script's knobs are found as it runs, and it needs no spec. Use `tune run`."
        )
    leave_out: dict[str, Any] = {}
    if spec.trainer:
        leave_out = {"trainer": _READ_AGAIN}
        if not trainer_named(spec.trainer.kind).can_shorten:
            leave_out["trial"] = {"shorten"}
        if spec.baseline == spec.trainer.present:
            leave_out["baseline"] = True
    content = spec.model_dump(mode="json", exclude_defaults=True, exclude=leave_out)
    problem = problem_of(spec, gpus, gpus)
    layouts, knobs = enumerate_layouts(problem), {knob.name: knob for knob in problem.knobs}
    if spec.model and spec.model.arch == "vit":
        del content["model"]["seq"]  # it follows from the image
    offered = spec.command.offered

    def is_written(knob: Knob, allowed: Sequence[Value] | None) -> bool:
        """A switch is left to the installation that runs the spec, unless the user has set it."""
        if knob.level == "switch":
            own = spec.command.switches.get(knob.name, knob.default)
            return allowed != offered.get(knob.name, (own,))
        varies = len({layout[knob] for layout in layouts}) > 1
        is_idle = knob not in CORE and not knob.is_searched and allowed == (knob.default,)
        return varies or (len(allowed or ()) == 1 and not is_idle)

    content["knobs"] = {
        name: "free" if allowed is None else list(allowed)
        for name, allowed in spec.knobs
        if is_written(knobs[name], allowed)
    }
    # An empty baseline is the layout with every knob at its default.
    stated = {k: v for k, v in content.items() if v != {} or k == "baseline"}
    content = {"version": spec.version} | stated
    content["budget"] = {"trials": spec.budget.trials} | content.get("budget", {})
    heading = "# Pin a knob, list values, or write `free`. docs/specs.md has every key.\n"
    if spec.command.present:
        heading += "# The baseline is the command's own layout.\n"
    if names := ", ".join(name for name in offered if name not in content.get("knobs", ())):
        lines = textwrap.wrap(f"These switches are searched too: {names}.", 98)
        heading += "".join(f"# {line}\n" for line in lines)
    body = yaml.safe_dump(
        content, sort_keys=False, default_flow_style=None, allow_unicode=True, width=100
    )
    return heading + body
