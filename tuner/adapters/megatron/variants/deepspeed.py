"""Megatron-DeepSpeed. Without --deepspeed it is an old Megatron-LM."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tuner.adapters.bindings import Binding, Custom, Settings
from tuner.adapters.context import LaunchContext, command_of, flags_of
from tuner.adapters.megatron import reading, rules
from tuner.adapters.megatron.bindings import (
    BINDINGS,
    ep_binding,
    recomputation_binding,
    write_scatter_gather,
)
from tuner.adapters.megatron.lm import MegatronLM
from tuner.adapters.users import Arguments, Description
from tuner.command import deepspeed_json
from tuner.command.flags import Flags
from tuner.command.line import CommandLine
from tuner.errors import InputError
from tuner.knobs.knob import Knob
from tuner.knobs.layout import (
    CORE,
    CP,
    DP,
    INTERLEAVE,
    PARTITION_ACTIVATIONS,
    SCATTER_GATHER,
    ZERO,
    Layout,
)
from tuner.space.rules import ONE_WAY_TO_SPLIT_TRANSFERS, Rule, no_selective, switched_off
from tuner.spec.models.model import Model
from tuner.spec.schema import PLAIN_ATTENTION, Spec


def _is_pipelined(x: Layout, flags: Flags) -> bool:
    """True if the layout runs in DeepSpeed's pipeline engine.

    That engine refuses ZeRO 2 and 3, even with one stage.
    """
    return x.pp > 1 or (x.zero < 2 and not flags.has("no-pipeline-parallel"))


_ENGINE_RULES = (
    Rule(
        "partitioning-needs-the-pipeline-engine",
        PARTITION_ACTIVATIONS,
        lambda x, p: not x.effective().partition_activations or _is_pipelined(x, flags_of(p.spec)),
        "outside DeepSpeed's pipeline engine, partitioned checkpoints fail in the first step",
        "Allow knobs.partition_activations false",
    ),
    switched_off(INTERLEAVE, "DeepSpeed's pipeline would train only the first chunk"),
    Rule(
        "zero2-needs-pp1",
        ZERO,
        lambda x, p: x.zero < 2 or x.pp == 1,
        "DeepSpeed's pipeline (pp {x.pp}) has no ZeRO {x.zero}",
        "Allow knobs.pp 1, or a lower knobs.zero",
    ),
    ONE_WAY_TO_SPLIT_TRANSFERS,
)
_NO_SELECTIVE = no_selective(
    "with flash attention, Megatron-DeepSpeed has nothing to recompute selectively",
    name="selective-needs-plain-attention",
)


def _on_experts(spec: Spec) -> list[Rule]:
    """The rules for DeepSpeed's own MoE layers, if the model has them."""
    if not (spec.model and spec.model.experts > 1):
        return []
    why, fix = "DeepSpeed refuses its MoE layers under ZeRO 3", "Lower knobs.zero"
    return [
        Rule("experts-need-zero-2", ZERO, lambda x, p: x.zero < 3, why, fix),
        switched_off(SCATTER_GATHER, "DeepSpeed's pipeline cannot split what MoE stages send"),
    ]


def _read_scatter_gather(settings: Settings) -> dict[str, Any]:
    is_on = deepspeed_json.value_at(settings.deepspeed_json or "{}", "pipeline", "pipe_partitioned")
    has_experts = (settings.flags.value("num-experts") or "1").split()[:1] != ["1"]
    is_impossible = settings.flags.has("sequence-parallel") or has_experts
    return {"scatter_gather": is_on is not False and not is_impossible}


def _write_full_recomputation(flags: Flags, context: LaunchContext) -> Flags:
    x = context.layout.effective()
    # Outside the pipeline engine, --checkpoint-activations works only through DeepSpeed.
    via_deepspeed = flags.has("deepspeed-activation-checkpointing") or not _is_pipelined(x, flags)
    return flags.setting(
        [
            ("checkpoint-activations", True),
            ("checkpoint-num-layers", x.recompute_layers),
            ("deepspeed-activation-checkpointing", via_deepspeed or x.partition_activations),
            ("partition-activations", x.partition_activations),
        ]
    )


def _read_zero(settings: Settings) -> dict[str, Any]:
    return {"zero": deepspeed_json.zero_stage(settings.deepspeed_json or "{}")}


def _write_zero(flags: Flags, context: LaunchContext) -> Flags:
    is_plain = not _is_pipelined(context.layout, flags)
    return flags.setting([("zero-stage", context.layout.zero), ("no-pipeline-parallel", is_plain)])


# The bindings under --deepspeed. They write flags only; `arguments` writes the JSON.
_ENGINE_BINDINGS = (
    Custom((SCATTER_GATHER,), _read_scatter_gather, write_scatter_gather),
    recomputation_binding(_write_full_recomputation),
    Custom((ZERO,), _read_zero, _write_zero),
)


def _with_overrides(bindings: Sequence[Binding], others: Sequence[Binding]) -> tuple[Binding, ...]:
    """`bindings`, with each of `others` in place of the one that binds the same knobs."""
    by_knobs = {binding.knobs: binding for binding in (*bindings, *others)}
    return tuple(by_knobs.values())


class MegatronDeepSpeed(MegatronLM):
    """Megatron-DeepSpeed: an old Megatron-LM that runs on DeepSpeed's engine under --deepspeed."""

    kind = "megatron-deepspeed"
    # It forked before Megatron-LM had any switch of its own.
    bindings = _with_overrides(
        [each for each in BINDINGS if set(each.knobs) <= set(CORE)],
        [ep_binding("moe-expert-parallel-size")],
    )

    def recognises(self, line: CommandLine) -> bool:
        has_deepspeed = "deepspeed" in reading.old_source(line, "arguments.py")
        return reading.is_megatron(line) and (has_deepspeed or line.flags.has("deepspeed*"))

    def sketch(self, model: Model) -> Sequence[str] | None:
        flags = ("--seq-length", str(model.seq), "--deepspeed", "--use-flash-attn")
        return ("python", "pretrain_gpt.py", *flags)

    def describe(self, line: CommandLine, gpus: int) -> Description:
        found = super().describe(line, gpus)
        knobs = {**found.knobs, "cp": [(found.present or {}).get("cp", 1)]}
        if (text := found.deepspeed_json) is not None:
            knobs["sequence_parallel"] = [line.flags.has("sequence-parallel")]
            knobs |= {"zero": deepspeed_json.zero_stages(text), "interleave": [1]}
        features = tuple(dict.fromkeys([*found.features, reading.OLD_CHECKOUT]))
        return replace(found, features=features, knobs=knobs)

    def rules(self, spec: Spec) -> Sequence[Rule]:
        command = command_of(spec)
        found = [] if PLAIN_ATTENTION in command.features else [_NO_SELECTIVE]
        present_cp = command.present.cp if command.present else 1
        why, fix = "Megatron-DeepSpeed has no context parallelism", "Leave knobs.cp out"
        found.append(Rule("no-cp", CP, lambda x, p: x.cp == present_cp, why, fix))
        if not flags_of(spec).has("deepspeed"):
            return [*found, *super().rules(spec)]
        return [
            *found,
            *self._rules_of_checkout(spec),
            *_ENGINE_RULES,
            rules.even_stages(spec),
            *_on_experts(spec),
        ]

    def arguments(self, context: LaunchContext) -> Arguments:
        found = super().arguments(context)
        if context.command.deepspeed_json is None:
            return found
        is_split = context.layout.effective().scatter_gather
        sections = {"pipeline": {"pipe_partitioned": is_split, "grad_partitioned": is_split}}
        if not context.flags.has("deepspeed-config") and context.job.precision != "fp32":
            sections[context.job.precision] = {"enabled": True}
        flags = found.flags.setting([("deepspeed_config", deepspeed_json.FILE)])
        if found.micro_batches:
            short = context.layout.with_micro_batches(found.micro_batches[0])
            context = replace(context, layout=short)
        return replace(found, flags=flags).with_deepspeed_json(context, **sections)

    def resuming(self, spec: Spec) -> Mapping[Knob, str]:
        found = dict(super().resuming(spec))
        if flags_of(spec).has("deepspeed"):
            why = "DeepSpeed saves each rank's shard; convert it with ds_to_universal.py first"
            found = dict.fromkeys((*found, DP), why)
        return found

    def _has_layout_strings(self, line: CommandLine) -> bool:
        return False

    def _has_flash(self, flags: Flags, features: Sequence[str]) -> bool:
        return flags.has("use-flash-attn*")

    def _bindings_for(self, flags: Flags) -> Sequence[Binding]:
        return _with_overrides(self.bindings, _ENGINE_BINDINGS if flags.has("deepspeed") else ())

    def _settings(self, settings: Settings, line: CommandLine) -> Settings:
        if not line.flags.has("deepspeed"):
            return settings
        if line.flags.has("num-layers-per-virtual-pipeline-stage"):
            raise InputError(
                "under --deepspeed, --num-layers-per-virtual-pipeline-stage trains only the first "
                "chunk of each stage, without a word. Remove one of the two."
            )
        path = line.flags.value("deepspeed-config")
        text = deepspeed_json.read_deepspeed_json(line.located(path)) if path else "{}"
        return replace(settings, deepspeed_json=text)

    def _environment(self, flags: Flags, context: LaunchContext) -> dict[str, str]:
        if context.is_baseline and "CUDA_DEVICE_MAX_CONNECTIONS" in context.env:
            return {}
        uses_deepspeed = flags.has("deepspeed")
        is_needed = context.layout.effective().sequence_parallel or not uses_deepspeed
        return {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if is_needed else {}
