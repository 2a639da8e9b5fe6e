"""ms-swift's Megatron back end."""

import re
from dataclasses import replace

from tuner.adapters.base import Description, Question
from tuner.adapters.bindings import Changes
from tuner.adapters.context import LaunchContext
from tuner.adapters.huggingface.dialects import SWIFT
from tuner.adapters.megatron import reading
from tuner.adapters.megatron.variants.wrapper import KEPT, Wrapper, as_flags
from tuner.command.flags import Flags
from tuner.command.launch import File
from tuner.command.line import CommandLine
from tuner.command.sources import model_config
from tuner.errors import InputError
from tuner.logs.formats.swift import SwiftMegatronLog
from tuner.logs.readings import Reader
from tuner.spec.models.hub import model_in
from tuner.spec.models.model import COST_ONLY, Model
from tuner.spec.schema import ADAPTERS, UNEVEN_LENGTHS, Spec

_OUTPUTS = ("save*", "*wandb*", "swanlab*", "tensorboard_dir", "push_to_hub", "merge_lora")


def _without_outputs(flags: Flags) -> Flags:
    """The flags without checkpoints and trackers, and with a scratch folder for the rest."""
    scratch = {"output_dir": File("output"), "report_to": "tensorboard"}
    return flags.without(*_OUTPUTS).setting(scratch.items())


class SwiftMegatron(Wrapper):
    """ms-swift's `megatron sft`: Megatron's names with underscores, and switches with a value."""

    kind = "megatron-swift"
    _DEFAULTS = Flags.of(
        {"micro_batch_size": 1, "global_batch_size": 16, "use_distributed_optimizer": True}
        | {"recompute_granularity": "selective", "expert_tensor_parallel_size": 1, "finetune": True}
        | {"moe_token_dispatcher_type": "alltoall", "moe_grouped_gemm": True}
        | {"cross_entropy_loss_fusion": True}
    )

    def recognises(self, line: CommandLine) -> bool:
        return re.search(r"swift[./]cli[./]_megatron", line.program) is not None

    def question(self, line: CommandLine) -> Question | None:
        return None  # it starts its process groups while it parses its arguments

    def describe(self, line: CommandLine, gpus: int) -> Description:
        found = super().describe(line, gpus)
        is_lora = line.flags.value("tuner_type", "train_type") == "lora"
        features = (*found.features, UNEVEN_LENGTHS, *[ADAPTERS] * is_lora)
        unmodelled = [*found.unmodelled, *SWIFT.other_work(line, line.flags)]
        model = self._model(line)
        if any(getattr(model, name) for name in COST_ONLY):  # which the flags have left out
            mtp = {"mtp_layers": line.flags.count("mtp_num_layers") or None}
            found = replace(found, model=model.model_dump(exclude_defaults=True) | mtp)
        return replace(found, features=features, unmodelled=unmodelled)

    def reader(self, spec: Spec) -> Reader:
        return SwiftMegatronLog()

    def balances_routing(self, spec: Spec) -> bool:
        return False  # its router is trained already

    def guarded(self, flags: Flags, line: CommandLine) -> Flags:
        return _without_outputs(flags)

    def _megatron_flags(self, line: CommandLine) -> Flags:
        own = Flags((*self._DEFAULTS.words, *line.flags.words)).only(*KEPT)
        words = {"true": True, "": True, "false": False, "none": None}
        values = ((name, str(own.value(name))) for name in own.names)
        flags = as_flags((name, words.get(text.lower(), text)) for name, text in values)
        is_fp16 = flags.has("fp16") or line.flags.value("torch_dtype") == "float16"
        model = self._model(line).model_copy(update=dict.fromkeys(COST_ONLY))  # no rule reads those
        shape = reading.model_flags(model, is_current=True) | {"vocab-size": model.vocab}
        shape = {name: value for name, value in shape.items() if not flags.has(name)}
        return flags.setting([*shape.items(), ("fp16", is_fp16), ("bf16", not is_fp16)])

    def _model(self, line: CommandLine) -> Model:
        name = line.flags.value("model") or ""
        if not (path := name and model_config(line, name, line.flags)):
            raise InputError(
                f"--model: the config.json of {name or 'the model'} is not on this machine, and "
                "Megatron's layouts depend on its shape. Download the model, or give its folder."
            )
        return Model.model_validate(model_in(path, line.flags.count("max_length")))

    def _with_changes(self, flags: Flags, changes: Changes) -> Flags:
        values = {k: str(v).lower() if isinstance(v, bool) else v for k, v in changes.items()}
        if values.get("recompute_granularity", "") is None:  # its default is selective
            values["recompute_granularity"] = "none"
        return flags.setting(values.items())

    def _for_a_trial(self, flags: Flags, context: LaunchContext) -> Flags:
        # It always saves after its last step, so the tuner ends it long before that one.
        limits = {"train_iters": 10 * context.steps, "save_steps": 10**6, "eval_iters": 0}
        off = dict.fromkeys(("check_model", "add_version"), "false")
        flags = _without_outputs(flags).without("num_train_epochs", "eval_steps")
        return flags.setting([*limits.items(), *off.items(), ("logging_steps", 1)])
