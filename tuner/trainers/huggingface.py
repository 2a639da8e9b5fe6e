"""Any script that hands its flags to Hugging Face's Trainer."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tuner.errors import InputError
from tuner.knobs.layout import GBS, MBS, RECOMPUTE, ZERO
from tuner.logs.huggingface import HuggingFaceLog
from tuner.logs.readings import Reader
from tuner.space.rules import Rule, no_selective
from tuner.spec.fields import Precision
from tuner.spec.hub import config_path, model_in
from tuner.spec.schema import PLAIN_ATTENTION, Spec
from tuner.trainers import deepspeed_json
from tuner.trainers.accelerate import accelerate_settings, deepspeed_json_of
from tuner.trainers.bindings import Custom, Settings, checked_layout, read_values, write_layout
from tuner.trainers.command import CommandLine
from tuner.trainers.context import LaunchContext, command_of, flags_of
from tuner.trainers.flags import Flags
from tuner.trainers.launch import File
from tuner.trainers.users import MICRO_BATCHES, Arguments, Description, UsersTrainer

_DEFAULT_MBS = 8
_SEQ_FLAGS = ("block_size", "max_seq_length", "max_length", "model_max_length", "cutoff_len")
_CHECKPOINTS_AND_TRACKERS = (
    *("resume_from_checkpoint", "save_*", "load_best_model_at_end"),
    *("push_to_hub*", "hub_model_id", "hub_strategy", "trackio_*"),
)
_NOT_IN_A_TRIAL = (
    *_CHECKPOINTS_AND_TRACKERS,
    *("eval_strategy", "evaluation_strategy", "eval_on_start", "do_eval", "do_predict"),
    *("logging_*", "auto_find_batch_size"),
)
# Flags that the Trainer has, and the no_trainer example scripts do not.
_TRAINER_ONLY_FLAGS = (
    *("do_train", "save_strategy", "save_steps", "save_total_limit", "logging_steps"),
    *("eval_strategy", "evaluation_strategy", "overwrite_output_dir", "dataloader_num_workers"),
)


def _read_batch(settings: Settings) -> dict[str, Any]:
    mbs = settings.count("per_device_train_batch_size") or _DEFAULT_MBS
    micro_batches = settings.count("gradient_accumulation_steps") or 1
    return {"mbs": mbs, "gbs": mbs * micro_batches * settings.ranks}


def _write_batch(flags: Flags, context: LaunchContext) -> Flags:
    flags = flags.setting([("per_device_train_batch_size", context.layout.mbs)])
    return flags.setting([("gradient_accumulation_steps", context.layout.micro_batches)])


def _read_zero(settings: Settings) -> dict[str, Any]:
    text = settings.deepspeed_json
    return {"zero": deepspeed_json.zero_stage(text) if text else _fsdp_stage(settings.flags)}


def _write_zero(flags: Flags, context: LaunchContext) -> Flags:
    """Points --deepspeed at the JSON that `arguments` writes, which holds the ZeRO stage."""
    file = deepspeed_json.FILE if context.command.deepspeed_json else None
    return flags.setting([("deepspeed", file)])


def _read_recompute(settings: Settings) -> dict[str, Any]:
    is_on = settings.flags.is_on(_recompute_flag(settings.flags))
    return {"recompute": "full" if is_on else "none"}


def _write_recompute(flags: Flags, context: LaunchContext) -> Flags:
    is_on = str(context.layout.recompute == "full").lower()
    return flags if context.keeps(RECOMPUTE) else flags.setting([(_recompute_flag(flags), is_on)])


class HuggingFace(UsersTrainer):
    """A script built on Hugging Face's Trainer, under DDP, FSDP or DeepSpeed."""

    kind = "hf-trainer"
    bindings = (
        Custom((MBS, GBS), _read_batch, _write_batch),
        Custom((ZERO,), _read_zero, _write_zero),
        Custom((RECOMPUTE,), _read_recompute, _write_recompute),
    )

    def recognises(self, line: CommandLine) -> bool:
        flags = line.flags
        has_both = flags.has("output_dir") and flags.has("model_name_or_path", "do_train")
        return has_both or flags.has("per_device_train_batch_size")

    def describe(self, line: CommandLine, gpus: int) -> Description:
        flags, accelerate = line.flags, accelerate_settings(line)
        path = flags.value("deepspeed") or accelerate.get("deepspeed_config_file")
        text = deepspeed_json.read_deepspeed_json(line.directory / path) if path else None
        if text is None and "zero_stage" in accelerate:
            text = deepspeed_json_of(accelerate)
        ranks = int(line.ranks or accelerate.get("num_processes") or gpus)
        present = read_values(self.bindings, Settings(flags, ranks, deepspeed_json=text))
        layout = checked_layout(present)
        is_plain = flags.value("attn_implementation") == "eager"
        return Description(
            model=_model_of(line),
            gbs=layout.gbs,
            precision=_precision_of(flags, accelerate),
            present=present,
            knobs={
                "mbs": sorted({*MICRO_BATCHES, layout.mbs}),
                "zero": deepspeed_json.zero_stages(text) if text else [layout.zero],
                "recompute": ["none", "full"],
            },
            deepspeed_json=text,
            features=(PLAIN_ATTENTION,) if is_plain else (),
        )

    def rules(self, spec: Spec) -> Sequence[Rule]:
        rules = [no_selective("the Trainer recomputes whole layers or none")]
        if command_of(spec).deepspeed_json is None:
            fsdp = _fsdp_stage(flags_of(spec))
            why, fix = "the ZeRO stage is DeepSpeed's to set", "Give the command --deepspeed FILE"
            rules.append(Rule("zero-needs-deepspeed", ZERO, lambda x, p: x.zero == fsdp, why, fix))
        return rules

    def arguments(self, context: LaunchContext) -> Arguments:
        precision = context.job.precision
        flags = write_layout(self.bindings, context.flags, context)
        if precision != "fp32" and not flags.is_on(precision):  # it was accelerate's setting
            flags = flags.setting([(precision, "true")])
        if context.job.device == "cpu":  # or each rank trains alone, and exits with 0
            flags = flags.setting([("use_cpu", "true")])
        if context.is_trial:
            flags = flags.without(*_NOT_IN_A_TRIAL).setting(
                [
                    ("output_dir", File("output")),
                    ("max_steps", context.steps),
                    ("save_strategy", "no"),
                    ("report_to", "none"),
                    ("logging_steps", 1),
                    ("include_num_input_tokens_seen", "true"),  # without it no time is printed
                    ("log_level", "info"),  # nor, without this, the global batch
                    ("disable_tqdm", "true"),
                ]
            )
        return Arguments(flags).with_deepspeed_json(context)

    def engine(self, spec: Spec) -> str | None:
        return "deepspeed" if command_of(spec).deepspeed_json else None

    def reader(self, spec: Spec) -> Reader:
        return HuggingFaceLog()

    def guarded(self, flags: Flags, program: str) -> Flags:
        # The no_trainer examples share the Trainer's commonest flags, and refuse the others.
        is_a_trainer = flags.has(*_TRAINER_ONLY_FLAGS)
        flags = flags.without(*_CHECKPOINTS_AND_TRACKERS, "logging_dir", "with_tracking")
        guards: dict[str, str | File] = {"output_dir": File("output"), "report_to": "none"}
        if is_a_trainer:
            return flags.setting([*guards.items(), ("save_strategy", "no")])
        return flags.changing(guards.items())


def _model_of(line: CommandLine) -> dict[str, Any] | None:
    """The model's keys from a config.json on this machine, or None. Nothing is downloaded."""
    flags = line.flags
    seq = flags.count(*_SEQ_FLAGS)
    name = flags.value("config_name") or flags.value("model_name_or_path")
    if not (name and seq) or flags.has("*lora*", "use_peft", "config_overrides"):
        return None
    with suppress(InputError):  # any other model is searched without the cost models
        if path := config_path(name, line.directory, may_download=False):
            return model_in(path, seq)
    return None


def _recompute_flag(flags: Flags) -> str:
    """The recomputation flag's name in this command. transformers 5 has both names."""
    name = "activation_checkpointing"
    return name if flags.has(name) else "gradient_checkpointing"


def _fsdp_stage(flags: Flags) -> int:
    """The ZeRO stage that --fsdp amounts to; 0 without sharding."""
    mode = flags.value("fsdp")
    if mode is None or mode.lower() == "false" or "no_shard" in mode:
        return 0
    return 2 if "shard_grad_op" in mode or "zero2" in mode else 3


def _precision_of(flags: Flags, accelerate: dict[str, Any]) -> Precision:
    half: tuple[Precision, ...] = ("bf16", "fp16")
    mixed = accelerate.get("mixed_precision")
    asked = (name for name in half if flags.is_on(name) or mixed == name)
    return next(asked, "fp32")
