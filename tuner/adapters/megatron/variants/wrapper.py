"""The base of tools that drive Megatron's engine with settings of their own.

Each reads its job into Megatron-LM's flags, and writes back only what a layout changes in them.
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from tuner.adapters.base import Arguments, Description, Trainer
from tuner.adapters.bindings import Changes
from tuner.adapters.context import LaunchContext
from tuner.adapters.megatron import stages
from tuner.adapters.megatron.lm import MegatronLM
from tuner.command.flags import Flags
from tuner.command.line import CommandLine
from tuner.knobs.layout import PARTITION_ACTIVATIONS
from tuner.knobs.switches import EP_OVERLAP, RECOMPUTE_MODULES, TP_OVERLAP
from tuner.space.rules import Rule, switched_off
from tuner.spec.models.model import Model
from tuner.spec.schema import Spec

_VIRTUAL = "virtual_pipeline_model_parallel_size"
_CHUNK_FLAGS = ("num-layers-per-virtual-pipeline-stage", "num-virtual-stages-per-pipeline-rank")
# The settings that say how the job is laid out. No other is kept, so neither is a secret.
KEPT = (
    *("*_parallel_size", "*_batch_size", "sequence_parallel", "recompute_*", "*overlap*", "moe_*"),
    *("use_distributed_optimizer", "use_megatron_fsdp", "use_precision_aware_optimizer", "bf16"),
    *("fp16", "fp8_param_gather", "optimizer_cpu_offload", "delay_wgrad_compute", "cuda_graph_*"),
    *(*stages.UNEVEN, *stages.PATTERN, "mtp_num_layers", "defer_embedding_wgrad_compute"),
    *("distribute_saved_activations", "*_dropout", "fp8_format", "finetune", "no_load_optim"),
    *("calculate_per_token_loss", "cpu_offloading*", "*optim_fully_reshardable", "ckpt_format"),
    "cross_entropy_*",
)
# A wrapper sets these up by more than one setting, so they stay as the user has them.
_SET_ELSEWHERE = (TP_OVERLAP, EP_OVERLAP, RECOMPUTE_MODULES)


def as_flags(values: Iterable[tuple[str, Any]]) -> Flags:
    """Settings as Megatron-LM's flags, in which a switch has no value."""
    named = ((_CHUNK_FLAGS[1] if name == _VIRTUAL else name, value) for name, value in values)
    return Flags(()).setting((name.replace("_", "-"), value) for name, value in named)


class Wrapper(MegatronLM):
    """A tool whose job is read and searched as the Megatron-LM command that it amounts to."""

    can_shorten = False
    rehearsing = Trainer.rehearsing  # it has no --fake-process-group
    _usual_flags: tuple[str, ...] = ()  # of its recipes, as Megatron-LM's

    @abstractmethod
    def _megatron_flags(self, line: CommandLine) -> Flags:
        """The job as Megatron-LM's flags, with the model."""

    @abstractmethod
    def _with_changes(self, flags: Flags, changes: Changes) -> Flags:
        """The tool's own flags, with these settings by Megatron's names. None unsets one."""

    @abstractmethod
    def _for_a_trial(self, flags: Flags, context: LaunchContext) -> Flags:
        """The tool's own flags under a trial's guards."""

    def judges(self, spec: Spec) -> bool:
        return False

    def sketch(self, model: Model) -> Sequence[str] | None:
        return (*(super().sketch(model) or ()), *self._usual_flags)

    def describe(self, line: CommandLine, gpus: int) -> Description:
        flags = self._megatron_flags(line)
        command = ("python", "pretrain_gpt.py", *map(str, flags.words))
        found = super().describe(replace(line, command=command, answer={}), gpus)
        knobs = {knob: values for knob, values in found.knobs.items() if knob not in _SET_ELSEWHERE}
        # Its settings include every default, so an unknown one says nothing about the job.
        unmodelled = ["cpu_offloading"] * flags.has("cpu-offloading")
        return replace(found, knobs=knobs, resolved=flags, unmodelled=unmodelled)

    def rules(self, spec: Spec) -> Sequence[Rule]:
        why = f"{self.kind} has no setting for it"
        return [*super().rules(spec), switched_off(PARTITION_ACTIVATIONS, why)]

    def arguments(self, context: LaunchContext) -> Arguments:
        before = context.filled(*context.command.resolved)
        after = self._with_layout(before, context)
        changes: dict[str, bool | int | str | None] = {}
        for name in Flags((*before.words, *after.words)).without(*_CHUNK_FLAGS).names:
            if (old := before.value(name)) != (new := after.value(name)):
                changes[name.replace("-", "_")] = new == "" if "" in (old, new) else new
        if changes.keys() & {"pipeline_model_parallel_size", "pipeline_model_parallel_layout"} or (
            before.only(*_CHUNK_FLAGS) != after.only(*_CHUNK_FLAGS)
        ):
            changes[_VIRTUAL] = context.layout.interleave if context.layout.interleave > 1 else None
            changes.setdefault("pipeline_model_parallel_layout", after.value(stages.LAYOUT))
        flags = self._with_changes(context.flags, changes)
        flags = self._for_a_trial(flags, context) if context.is_trial else flags
        return Arguments(flags, self._environment(after, context))
