"""The settings that keep a Trainer's trial harmless, whether or not the probe loads."""

from tuner.adapters.huggingface.dialects import AXOLOTL, TRAINER, Dialect, Setting
from tuner.command.flags import Flags
from tuner.command.launch import File

_OUTPUT = File("output")
_PREPARED = "dataset_prepared_path"  # unless it is set, axolotl writes to ./last_run_prepared
_CHECKPOINTS_AND_TRACKERS = (
    *("resume_from_checkpoint", "save_*", "load_best_model_at_end"),
    *("push_to_hub*", "hub_model_id", "hub_strategy", "trackio_*"),
)
_NOT_IN_A_TRIAL = (
    *_CHECKPOINTS_AND_TRACKERS,
    *("eval_strategy", "evaluation_strategy", "eval_on_start", "do_eval", "do_predict"),
    *("logging_*", "auto_find_batch_size"),
)
# Removing a flag restores the config file's value, so each of these is written as off.
_OFF: dict[str, Setting] = {
    **dict.fromkeys(("push_to_hub", "load_best_model_at_end", "auto_find_batch_size"), False),
    **dict.fromkeys(("eval_on_start", "do_eval", "do_predict"), False),
    **dict.fromkeys(("eval_strategy", "evaluation_strategy"), "no"),
    "resume_from_checkpoint": None,
    "logging_strategy": "steps",
    "logging_dir": _OUTPUT,
}
# Flags that the Trainer has, and the no_trainer example scripts do not.
_TRAINER_ONLY_FLAGS = (
    *("do_train", "save_strategy", "save_steps", "save_total_limit", "logging_steps"),
    *("eval_strategy", "evaluation_strategy", "overwrite_output_dir", "dataloader_num_workers"),
)


def names_set_by(config: Flags, dialect: Dialect) -> Flags:
    """Of a config file's settings, the names that a launch depends on. No value is kept."""
    wanted = (*_OFF, *dialect.off, "activation_checkpointing", _PREPARED)
    wanted += ("batch_size", "eval_batch_size", "torch_compile_*")
    return Flags(tuple(f"--{name}" for name in config.only(*wanted).names))


def evaluates(flags: Flags, config: Flags) -> bool:
    """Whether the user's run may evaluate. Of its config file, only the names are known."""
    names = ("eval_strategy", "evaluation_strategy")
    return (flags.value(*names) or "no") != "no" or flags.is_on("do_eval") or config.has(*names)


def for_a_trial(flags: Flags, dialect: Dialect, config: Flags, steps: int) -> Flags:
    """The flags for a short run that logs each step, and neither saves, resumes nor evaluates."""
    flags = flags.without(*_NOT_IN_A_TRIAL)
    stated = Flags((*config.words, *dialect.overrides(flags).words))
    off = {name: value for name, value in (_OFF | dict(dialect.off)).items() if stated.has(name)}
    limits: dict[str, Setting] = {"output_dir": _OUTPUT, "max_steps": steps, "save_strategy": "no"}
    if dialect is AXOLOTL and not stated.has(_PREPARED):
        limits[_PREPARED] = File("prepared")
    return dialect.setting(flags, limits | dict(dialect.guards) | off)


def for_a_template(flags: Flags, dialect: Dialect) -> Flags:
    """The flags without checkpoints and trackers, with none added that the program may not know."""
    # The no_trainer examples share the Trainer's commonest flags, and refuse the others.
    has_file = dialect.config_file(flags) is not None
    is_a_trainer = dialect is not TRAINER or flags.has(*_TRAINER_ONLY_FLAGS)
    flags = flags.without(*_CHECKPOINTS_AND_TRACKERS, "logging_dir", "with_tracking")
    if not is_a_trainer:
        return flags.changing([("output_dir", _OUTPUT), ("report_to", "none")])
    off: dict[str, Setting] = {"output_dir": _OUTPUT, "report_to": "none", "save_strategy": "no"}
    if has_file:
        off |= {"push_to_hub": False, "load_best_model_at_end": False, **dialect.off}
    return dialect.setting(flags, off)
