"""The Trainer's switches: which of them a job has, their rules, and their settings."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from tuner.adapters.context import LaunchContext, command_of
from tuner.adapters.huggingface.dialects import AXOLOTL, TRAINER, TRL, Setting
from tuner.adapters.huggingface.reading import TrainerJob
from tuner.command import deepspeed_json
from tuner.command.launchers import accelerate
from tuner.knobs.knob import SWITCH, Knob, Value
from tuner.knobs.switches import (
    COMPILE,
    HSDP,
    LIGER,
    OVERLAP_GRAD_REDUCE,
    RECOMPUTE_EVERY,
    SKIP_UNUSED_SEARCH,
)
from tuner.space.rules import HSDP_NEEDS_NODES, Rule, shards_on_a_node, switch_needs
from tuner.spec.schema import Spec

KNOBS = (OVERLAP_GRAD_REDUCE, COMPILE, LIGER, RECOMPUTE_EVERY, HSDP, SKIP_UNUSED_SEARCH)
PACKAGES = ("liger_kernel", "triton")  # that some of them need
_UNUSED, _OPTIONS = "ddp_find_unused_parameters", "activation_checkpointing_kwargs"
_USUAL_OPTIONS = {"use_reentrant": False}


def _checkpointing_options(job: TrainerJob) -> dict[str, Any] | None:
    """The options that the job gives checkpointing; None if they cannot be read."""
    try:
        return dict(json.loads(job.stated.value(_OPTIONS, "gradient_checkpointing_kwargs") or "{}"))
    except (ValueError, TypeError):
        return None


def read(job: TrainerJob) -> dict[str, Value]:
    """The values that the job gives the switches, by name."""
    settings, every = job.settings, (_checkpointing_options(job) or {}).get("every_n_layers")
    is_dynamo = job.line.env.get("ACCELERATE_DYNAMO_BACKEND", "NO") != "NO"
    overlaps = deepspeed_json.value_at(
        job.deepspeed_json or "{}", "zero_optimization", "overlap_comm"
    )
    found: dict[Knob, Value] = {
        OVERLAP_GRAD_REDUCE: overlaps is True,
        COMPILE: settings.is_on("torch_compile") or is_dynamo,
        LIGER: settings.is_on(job.dialect.names.get("use_liger_kernel", "use_liger_kernel")),
        RECOMPUTE_EVERY: every if every != 1 and every in RECOMPUTE_EVERY.values else 0,
        SKIP_UNUSED_SEARCH: settings.has(_UNUSED) and not settings.is_on(_UNUSED),
    }
    return {knob.name: value for knob, value in found.items()}


def offered(job: TrainerJob) -> dict[Knob, Sequence[Value]]:
    """The switches that this installation has, and that go with the job's other settings."""
    env, answer, model = job.line.env, job.line.answer, job.model_at(None) or {}
    packages, options = answer.get("packages"), _checkpointing_options(job)
    is_ddp = not (job.deepspeed_json or job.named_stage is not None or job.fsdp_config)
    is_plain = bool(model) and not model.get("rough")  # a text model of a known family
    is_possible = {
        OVERLAP_GRAD_REDUCE: job.deepspeed_json is not None,
        COMPILE: (packages is None or "triton" in packages) and not job.is_quantized,
        LIGER: "liger_kernel" in (packages or ()) and is_plain and job.dialect is not AXOLOTL,
        RECOMPUTE_EVERY: answer.get("recomputes_partly")
        and job.dialect in (TRAINER, TRL)
        and not (job.fsdp_recomputes or job.forces_recompute)
        and options is not None
        and all(k == "every_n_layers" or _USUAL_OPTIONS.get(k) is v for k, v in options.items()),
        HSDP: env.get("FSDP_VERSION") == "2"
        and not accelerate.is_set(env, "ACCELERATE_USE_PARALLELISM_CONFIG"),
        # Only in such a model does every step use every parameter.
        SKIP_UNUSED_SEARCH: is_ddp
        and is_plain
        and model.get("experts", 1) == 1
        and not (job.stated.has(_UNUSED) or "text_config" in (answer.get("config") or ())),
    }
    return {k: (0, 2, 3, 4) if k is RECOMPUTE_EVERY else SWITCH for k in KNOBS if is_possible[k]}


def rules(spec: Spec) -> Iterator[Rule]:
    """Where tune may turn each switch on. The user's own stay on everywhere."""
    command = command_of(spec)
    if OVERLAP_GRAD_REDUCE.name not in command.switches:
        yield switch_needs(OVERLAP_GRAD_REDUCE, lambda x, p: x.zero in (1, 2), "ZeRO 1 or 2")
    if command.deepspeed_json and COMPILE.name not in command.switches:
        yield switch_needs(COMPILE, lambda x, p: x.zero < 3, "weights that ZeRO 3 does not gather")
    yield HSDP_NEEDS_NODES


def settings(context: LaunchContext) -> dict[str, Setting]:
    """The Trainer's settings for the switches that the layout changes."""
    x, found = context.layout, dict[str, Setting]()
    for knob, name in ((COMPILE, "torch_compile"), (LIGER, "use_liger_kernel")):
        if context.switches(knob):
            found[name] = x[knob]
    if context.switches(SKIP_UNUSED_SEARCH) and x.dp > 1:
        found[_UNUSED] = not x[SKIP_UNUSED_SEARCH]
    if context.switches(RECOMPUTE_EVERY) and x.recompute == "full":
        found[_OPTIONS] = json.dumps(_USUAL_OPTIONS | {"every_n_layers": x[RECOMPUTE_EVERY] or 1})
    return found


def zero_settings(context: LaunchContext) -> dict[str, bool]:
    """The same for DeepSpeed's `zero_optimization`."""
    is_changed = context.switches(OVERLAP_GRAD_REDUCE) and context.layout.dp > 1
    return {"overlap_comm": context.layout[OVERLAP_GRAD_REDUCE]} if is_changed else {}


def variables(context: LaunchContext) -> dict[str, str]:
    """The same for accelerate's variables."""
    if not context.switches(HSDP):
        return {}
    shards = shards_on_a_node(context.layout, context.job.hardware.gpus_per_node)
    return {
        "ACCELERATE_USE_PARALLELISM_CONFIG": "true",
        "PARALLELISM_CONFIG_DP_SHARD_SIZE": str(shards),
        "PARALLELISM_CONFIG_DP_REPLICATE_SIZE": str(context.layout.dp // shards),
    }
