"""How each tool on top of the Trainer names its settings, and how it takes an override."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tuner.command.config_files import CONFIG_SUFFIXES
from tuner.command.flags import Flags
from tuner.command.launch import File, Word
from tuner.command.line import CommandLine
from tuner.command.sources import sources_of

Setting = bool | int | str | File | None
IMPLY_COMPILE = ("torch_compile_backend", "torch_compile_mode")  # with any value, even ""
_TRL_SCRIPTS = ("sft.py", "dpo.py", "kto.py", "grpo.py", "rloo.py", "reward.py")
# In any tool, these add a second model, or train a part of the weights at a time.
_OTHER_WORK = ("*teacher*", "use_asft_loss", "use_galore", "use_apollo", "use_badam", "mixture_of*")
_OTHER_SCRIPT = re.compile(r"(?:^|[./_])(dpo|kto|grpo|rloo|reward|rlhf)(?:\.py)?$")
_OTHER_TRAINER = re.compile(r"\b(\w*(?:PO|KTO|RLOO|Reward|PRM|GKD|Distillation)Trainer)[()]")


@dataclass(frozen=True)
class Dialect:
    """Flags, as in `--name value`, over an optional `--config` file."""

    name: str
    names: Mapping[str, str] = field(default_factory=dict)  # its own, by the Trainer's
    defaults: Mapping[str, object] = field(default_factory=dict)  # where not the Trainer's
    guards: Mapping[str, Setting] = field(default_factory=dict)  # that every trial adds
    off: Mapping[str, Setting] = field(default_factory=dict)  # for a trial, if the user sets them
    # The settings that change a step's work, each with the values that the cost models know.
    modelled: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def config_file(self, flags: Flags) -> str | None:
        """The name of the file whose settings the flags go over."""
        return flags.value("config")

    def overrides(self, flags: Flags) -> Flags:
        """The command's own settings, as flags with values. `--no_x` turns x off."""
        off = {name[3:]: False for name in flags.only("no_bf16", "no_*_checkpointing").names}
        return Flags((*flags.words, *Flags.of(off).words))

    def other_work(self, line: CommandLine, stated: Flags) -> list[str]:
        """What shows that a step is more than next-token training of one model, if anything."""
        chosen = [
            f"{name} {value}" if known else name
            for pattern, known in {**self.modelled, **dict.fromkeys(_OTHER_WORK, ())}.items()
            for name in stated.only(pattern).names
            if (value := str(stated.value(name))).lower() not in (*known, "false", "null")
        ]
        source = next(iter(sources_of(line).values()), "")
        found = _OTHER_SCRIPT.search(line.program) or _OTHER_TRAINER.search(source)
        return chosen or ([found[1]] if found else [])

    def checkpointing_name(self, stated: Flags) -> str:
        """The setting that decides recomputation: the newer one, where it is stated."""
        is_newer = self is not AXOLOTL and stated.has("activation_checkpointing")
        return "activation_checkpointing" if is_newer else "gradient_checkpointing"

    def setting(self, flags: Flags, values: Mapping[str, Setting]) -> Flags:
        """The flags with these settings, which have the Trainer's names, over the file's."""
        for name, value in values.items():
            flags = self._with(flags, self.names.get(name, name), value)
        return flags

    def _with(self, flags: Flags, name: str, value: Setting) -> Flags:
        if value is None and name in IMPLY_COMPILE:
            return flags.without(name)
        text = str(value).lower() if isinstance(value, bool) else "" if value is None else value
        return flags.without(f"no_{name}").setting([(name, text)])


class _AfterAFile(Dialect):
    """A dialect whose first word may be its config file."""

    def config_file(self, flags: Flags) -> str | None:
        first = str(flags.words[0]) if flags.words else ""
        return first if first.endswith(CONFIG_SUFFIXES) else None


class _OmegaConf(_AfterAFile):
    """After a file, overrides are `name=value`, and the value is YAML."""

    def overrides(self, flags: Flags) -> Flags:
        if not self.config_file(flags):
            return super().overrides(flags)
        return Flags(tuple(f"--{word}".replace('"', "") for word in flags.words[1:]))

    def _with(self, flags: Flags, name: str, value: Setting) -> Flags:
        if not self.config_file(flags):
            return super()._with(flags, name, value)
        text = {"None": "null", "True": "true", "False": "false", "no": '"no"'}.get(
            str(value), value
        )
        word = File(value.name, f"{name}=") if isinstance(value, File) else f"{name}={text}"
        return Flags((*(w for w in flags.words if not _start(w).startswith(f"{name}=")), word))


class _Fire(_AfterAFile):
    """Overrides are `--name=value`, and the value is a Python literal."""

    def _with(self, flags: Flags, name: str, value: Setting) -> Flags:
        value = None if value == "no" else value  # which axolotl would take for False
        word = File(value.name, f"--{name}=") if isinstance(value, File) else f"--{name}={value}"
        return Flags((*flags.without(name).words, word))


def _start(word: Word) -> str:
    return word.before if isinstance(word, File) else str(word)


_COUNTS_TIME: dict[str, Setting] = {
    "report_to": "none",
    "logging_steps": 1,
    "include_num_input_tokens_seen": True,  # without the probe, no time is printed otherwise
    "log_level": "info",  # nor, without this, the global batch
    "disable_tqdm": True,
}
_NOT_OUTSIDE: dict[str, Setting] = {"push_to_hub": False, "eval_strategy": "no"}
TRAINER = Dialect("trainer", guards=_COUNTS_TIME)
TRL = Dialect(
    "trl",
    defaults={"gradient_checkpointing": True, "bf16": True, "max_length": 1024},
    guards=_COUNTS_TIME | _NOT_OUTSIDE,
)
LLAMA_FACTORY = _OmegaConf(
    "llama-factory",
    names={"use_liger_kernel": "enable_liger_kernel"},
    defaults={"cutoff_len": 2048, "finetuning_type": "lora"},
    guards=_COUNTS_TIME | _NOT_OUTSIDE,
    off={"use_swanlab": False},
    modelled={"stage": ("pt", "sft"), "finetuning_type": ("full", "lora", "oft")},
)
SWIFT = Dialect(
    "ms-swift",
    names={"model_name_or_path": "model"},
    defaults={"gradient_checkpointing": True, "per_device_train_batch_size": 1}
    | {"bf16": True, "tuner_type": "lora"},
    # It would check the model with its hub, and make a folder for each run.
    guards=_COUNTS_TIME | _NOT_OUTSIDE | {"check_model": False, "add_version": False},
    modelled={"rlhf_type": ("",), "freeze_parameters*": (), "task_type": ("causal_lm",)},
)
AXOLOTL = _Fire(
    "axolotl",
    names={"model_name_or_path": "base_model", "per_device_train_batch_size": "micro_batch_size"}
    | {"config_name": "base_model_config", "model_revision": "revision_of_model"},
    modelled={"rl": ("",), "*reward_model": (), "kd_trainer": (), "diffusion": (), "qat": ()},
    defaults={"per_device_train_batch_size": 1, "bf16": True, "sequence_len": 512, "tf32": True},
    guards={"logging_steps": 1, "eval_strategy": "no"},
    off=dict.fromkeys(
        (
            *("saves_per_epoch", "save_steps", "save_first_step", "evals_per_epoch", "eval_steps"),
            *("hub_model_id", "auto_resume_from_checkpoints", "early_stopping_patience"),
            *("wandb_project", "mlflow_experiment_name", "comet_project_name", "profiler_steps"),
            *("use_wandb", "use_mlflow", "use_comet", "use_tensorboard", "use_trackio"),
            *("trackio_project_name", "use_swanlab", "swanlab_project", "use_otel_metrics"),
        )
    ),
)
IN_CODE = Dialect("in-code")  # the script builds the arguments itself, so no flag reaches them
_BUILDS = re.compile(r"(TrainingArguments|\b(SFT|[DKCR]?[A-Z]PO|KTO|RLOO|Reward|GKD)Config)\(")
_BY_PACKAGE = {"llamafactory": LLAMA_FACTORY, "swift": SWIFT, "axolotl": AXOLOTL, "trl": TRL}


def dialect_in(features: Sequence[str]) -> Dialect:
    """The dialect that a command's features name."""
    return next(
        (each for each in (*_BY_PACKAGE.values(), IN_CODE) if each.name in features), TRAINER
    )


def dialect_of(line: CommandLine) -> Dialect:
    """The dialect of the command's program: by its package, or else by what its source imports."""
    names = "|".join(_BY_PACKAGE)
    inside = re.search(rf"(?:^|/)({names})[./](?:cli|scripts|launcher)\b", line.program)
    if inside:
        return _BY_PACKAGE[inside[1]]
    if sources := sources_of(line):
        source, whole = next(iter(sources.values())), "".join(sources.values())
        builds = _BUILDS.search(whole) and not re.search("HfArgumentParser|TrlParser", whole)
        if builds or line.answer.get("sets_batch"):
            return IN_CODE
        imported = re.search(r"^\s*(?:from|import) (trl|llamafactory)\b", source, re.MULTILINE)
        return _BY_PACKAGE[imported[1]] if imported else TRAINER
    return TRL if Path(line.program).name in _TRL_SCRIPTS else TRAINER
