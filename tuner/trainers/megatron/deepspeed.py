"""Megatron-DeepSpeed. Without --deepspeed it is an old Megatron-LM."""

from collections.abc import Sequence
from dataclasses import replace

from tuner.errors import InputError
from tuner.space.layout import Layout
from tuner.space.rules import ONE_WAY_TO_SPLIT_TRANSFERS, Rule, switched_off
from tuner.spec.schema import PLAIN_ATTENTION, Spec
from tuner.trainers import deepspeed_json
from tuner.trainers.command import CommandLine
from tuner.trainers.flags import Flags
from tuner.trainers.megatron import reading, rules
from tuner.trainers.megatron.lm import MegatronLM
from tuner.trainers.users import Arguments, Description, Run, command_of, flags_of


def _is_pipelined(x: Layout, flags: Flags) -> bool:
    """DeepSpeed's pipeline engine refuses ZeRO 2 and 3 even with one stage."""
    return x.pp > 1 or (x.zero < 2 and not flags.has("no-pipeline-parallel"))


_ENGINE_RULES = (
    Rule(
        "partitioning-needs-the-pipeline-engine",
        "partition_activations",
        lambda x, p: not x.effective().partition_activations or _is_pipelined(x, flags_of(p.spec)),
        "outside DeepSpeed's pipeline engine, partitioned checkpoints fail in the first step",
        "Allow knobs.partition_activations false",
    ),
    switched_off("interleave", "DeepSpeed's pipeline would train only the first chunk"),
    Rule(
        "zero2-needs-pp1",
        "zero",
        lambda x, p: x.zero < 2 or x.pp == 1,
        "DeepSpeed's pipeline (pp {x.pp}) has no ZeRO {x.zero}",
        "Allow knobs.pp 1, or a lower knobs.zero",
    ),
    ONE_WAY_TO_SPLIT_TRANSFERS,
)
_NO_SELECTIVE = Rule(
    "selective-needs-plain-attention",
    "recompute",
    lambda x, p: x.recompute != "selective",
    "with flash attention, Megatron-DeepSpeed has nothing to recompute selectively",
    "Allow knobs.recompute none or full",
)


class MegatronDeepSpeed(MegatronLM):
    kind = "megatron-deepspeed"
    _ep_flag = "moe-expert-parallel-size"

    def recognises(self, line: CommandLine) -> bool:
        has_deepspeed = "deepspeed" in reading.old_source(line, "arguments.py")
        return reading.is_megatron(line) and (has_deepspeed or line.flags.has("deepspeed*"))

    def describe(self, line: CommandLine, gpus: int) -> Description:
        found, flags = super().describe(line, gpus), line.flags
        features = tuple(dict.fromkeys([*found.features, reading.OLD_LAYOUT]))
        own_cp = found.present.cp if found.present else 1
        found = replace(found, features=features, knobs={**found.knobs, "cp": [own_cp]})
        if not flags.has("deepspeed"):
            return found
        if flags.has("num-layers-per-virtual-pipeline-stage"):
            raise InputError(
                "under --deepspeed, --num-layers-per-virtual-pipeline-stage trains only the first "
                "chunk of each stage, without a word. Remove one of the two."
            )
        path = flags.value("deepspeed-config")
        text = deepspeed_json.read_deepspeed_json(line.directory / path) if path else "{}"
        is_split = flags.has("sequence-parallel")
        is_partitioned = deepspeed_json.setting(text, "pipeline", "pipe_partitioned") is not False
        own = {"zero": deepspeed_json.zero_stage(text), "scatter_gather": is_partitioned > is_split}
        knobs = {"zero": deepspeed_json.zero_stages(text), "sequence_parallel": [is_split]}
        return replace(
            found,
            present=found.present and found.present.model_copy(update=own),
            knobs={**found.knobs, **knobs, "interleave": [1]},
            deepspeed_json=text,
        )

    def rules(self, spec: Spec) -> Sequence[Rule]:
        command = command_of(spec)
        found = [] if PLAIN_ATTENTION in command.features else [_NO_SELECTIVE]
        present_cp = command.present.cp if command.present else 1
        why, fix = "Megatron-DeepSpeed has no context parallelism", "Leave knobs.cp out"
        found.append(Rule("no-cp", "cp", lambda x, p: x.cp == present_cp, why, fix))
        if not flags_of(spec).has("deepspeed"):
            return [*found, *super().rules(spec)]
        return [*found, *self._rules_of_checkout(spec), *_ENGINE_RULES, rules.EVEN_STAGES]

    def arguments(self, run: Run) -> Arguments:
        found, text, x = super().arguments(run), run.command.deepspeed_json, run.layout
        if text is None:
            return found
        is_partitioned = x.effective().scatter_gather
        sections = {
            "pipeline": dict.fromkeys(("pipe_partitioned", "grad_partitioned"), is_partitioned)
        }
        if not run.flags.has("deepspeed-config") and run.job.precision != "fp32":
            sections[run.job.precision] = {"enabled": True}
        config = deepspeed_json.with_layout(text, x, run.is_trial, **sections)
        flags = found.flags.setting([("deepspeed_config", deepspeed_json.FILE)])
        return replace(found, flags=flags, files={deepspeed_json.FILE.name: config})

    def _has_flash(self, flags: Flags, features: Sequence[str]) -> bool:
        return flags.has("use-flash-attn*")

    def _with_full_recomputation(self, flags: Flags, run: Run) -> Flags:
        if not flags.has("deepspeed"):
            return super()._with_full_recomputation(flags, run)
        x = run.layout.effective()
        # Outside the pipeline engine, --checkpoint-activations works only through DeepSpeed.
        has_own = flags.has("deepspeed-activation-checkpointing") or not _is_pipelined(x, flags)
        return flags.setting(
            [
                ("checkpoint-activations", True),
                ("checkpoint-num-layers", x.recompute_layers),
                ("deepspeed-activation-checkpointing", has_own or x.partition_activations),
                ("partition-activations", x.partition_activations),
            ]
        )

    def _with_zero(self, flags: Flags, run: Run) -> Flags:
        if not flags.has("deepspeed"):
            return super()._with_zero(flags, run)
        x = run.layout
        is_plain = not _is_pipelined(x, flags)
        return flags.setting([("zero-stage", str(x.zero)), ("no-pipeline-parallel", is_plain)])

    def _environment(self, run: Run) -> dict[str, str]:
        is_needed = run.layout.effective().sequence_parallel or not run.flags.has("deepspeed")
        return {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if is_needed else {}
