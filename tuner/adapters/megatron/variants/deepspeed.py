"""Megatron-DeepSpeed. Without --deepspeed it is an old Megatron-LM."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tuner.adapters.base import Arguments, Description, Trainer
from tuner.adapters.bindings import Binding, Changes, Settings
from tuner.adapters.context import LaunchContext, flags_of
from tuner.adapters.megatron import bindings as usual
from tuner.adapters.megatron import reading, rules
from tuner.adapters.megatron.lm import MegatronLM
from tuner.command import deepspeed_json
from tuner.command.flags import Flags
from tuner.command.line import CommandLine
from tuner.errors import InputError
from tuner.knobs import layout as core
from tuner.knobs.knob import Knob
from tuner.knobs.layout import CP, INTERLEAVE, SCATTER_GATHER, ZERO, Layout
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
        core.PARTITION_ACTIVATIONS,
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
_EXPERT_RULES = (  # for DeepSpeed's own MoE layers
    Rule(
        "experts-need-zero-2",
        ZERO,
        lambda x, p: x.zero < 3,
        "DeepSpeed refuses its MoE layers under ZeRO 3",
        "Lower knobs.zero",
    ),
    switched_off(SCATTER_GATHER, "DeepSpeed's pipeline cannot split what MoE stages send"),
)
_NO_SELECTIVE = no_selective(
    "with flash attention, Megatron-DeepSpeed has nothing to recompute selectively",
    name="selective-needs-plain-attention",
)


def _read_scatter_gather(settings: Settings) -> bool:
    is_on = deepspeed_json.value_at(settings.deepspeed_json or "{}", "pipeline", "pipe_partitioned")
    has_experts = (settings.flags.value("num-experts") or "1").split()[:1] != ["1"]
    return is_on is not False and not (settings.flags.has("sequence-parallel") or has_experts)


def _write_full_recomputation(flags: Flags, context: LaunchContext) -> Changes:
    x = context.layout.effective()
    # Outside the pipeline engine, --checkpoint-activations works only through DeepSpeed.
    via_deepspeed = flags.has("deepspeed-activation-checkpointing") or not _is_pipelined(x, flags)
    return {
        "checkpoint-activations": True,
        "checkpoint-num-layers": x.recompute_layers,
        "deepspeed-activation-checkpointing": via_deepspeed or x.partition_activations,
        "partition-activations": x.partition_activations,
    }


def _write_zero(flags: Flags, context: LaunchContext) -> Changes:
    x = context.layout
    return {"zero-stage": x.zero, "no-pipeline-parallel": not _is_pipelined(x, flags)}


# It forked before Megatron-LM had any switch of its own.
_BINDINGS = {each.knob: each for each in usual.BINDINGS if each.knob in core.CORE}
_BINDINGS[core.EP] = usual.ep_binding("moe-expert-parallel-size")
# The bindings under --deepspeed. They write flags only; `arguments` writes the JSON.
_ENGINE_BINDINGS = _BINDINGS | {
    SCATTER_GATHER: replace(_BINDINGS[SCATTER_GATHER], read=_read_scatter_gather),
    core.RECOMPUTE: usual.recompute_binding(_write_full_recomputation),
    ZERO: Binding(
        ZERO, read=lambda s: deepspeed_json.zero_stage(s.deepspeed_json), write=_write_zero
    ),
}


class MegatronDeepSpeed(MegatronLM):
    """Megatron-DeepSpeed: an old Megatron-LM that runs on DeepSpeed's engine under --deepspeed."""

    kind = "megatron-deepspeed"
    bindings = tuple(_BINDINGS.values())
    rehearsing = Trainer.rehearsing  # it has no --fake-process-group

    def recognises(self, line: CommandLine) -> bool:
        has_deepspeed = "deepspeed" in reading.old_source(line, "arguments.py")
        return reading.is_megatron(line) and (has_deepspeed or line.flags.has("deepspeed*"))

    def sketch(self, model: Model) -> Sequence[str] | None:
        flags = ("--seq-length", str(model.seq), "--deepspeed", "--use-flash-attn")
        return ("python", "pretrain_gpt.py", *flags)

    def describe(self, line: CommandLine, gpus: int) -> Description:
        found = super().describe(line, gpus)
        knobs = {**found.knobs, CP: [found.values.get("cp", 1) if found.has_baseline else 1]}
        if (text := found.deepspeed_json) is not None:
            knobs[core.SEQUENCE_PARALLEL] = [line.flags.has("sequence-parallel")]
            knobs |= {ZERO: deepspeed_json.zero_stages(text), INTERLEAVE: [1]}
        return replace(found, knobs=knobs)

    def rules(self, spec: Spec) -> Sequence[Rule]:
        command = spec.command
        found = [] if PLAIN_ATTENTION in command.features else [_NO_SELECTIVE]
        present_cp = command.present.cp if command.present else 1
        why, fix = "Megatron-DeepSpeed has no context parallelism", "Leave knobs.cp out"
        found.append(Rule("no-cp", CP, lambda x, p: x.cp == present_cp, why, fix))
        if (flags_of(spec).count("ds-sequence-parallel-size") or 1) > 1:
            why = "DeepSpeed's sequence parallelism takes neither mp nor pp"
            found += [switched_off(core.MP, why), switched_off(core.PP, why)]
        if not flags_of(spec).has("deepspeed"):
            return [*found, *super().rules(spec)]
        found += [*rules.shared(spec), *_ENGINE_RULES, rules.even_stages(spec)]
        return [*found, *(_EXPERT_RULES if spec.model and spec.model.experts > 1 else ())]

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
            found = dict.fromkeys((*found, core.DP), why)
        return found

    def _bindings_for(self, flags: Flags) -> Sequence[Binding]:
        return tuple(_ENGINE_BINDINGS.values()) if flags.has("deepspeed") else self.bindings

    def _settings(self, line: CommandLine, ranks: int) -> Settings:
        settings = Settings(line.flags, ranks, reading.features_of(line, is_fork=True))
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
