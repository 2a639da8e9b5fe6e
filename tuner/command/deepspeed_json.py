"""A user's DeepSpeed JSON, with a layout written into it."""

import json
from pathlib import Path
from typing import Any

from tuner.command.launch import File
from tuner.errors import InputError
from tuner.knobs.layout import Layout
from tuner.spec.document import read_json

FILE = File("ds_config.json")
_TRACKERS = ("tensorboard", "wandb", "comet", "csv_monitor", "monitor_config", "flops_profiler")
_SECTIONS = ("zero_optimization", "fp16", "bf16", "pipeline")
_TRIAL_SCALE_POWER = 12  # from 16, fp16 skips several steps before it applies one


def read_deepspeed_json(path: Path) -> str:
    """A DeepSpeed config file as JSON text, once its sections and ZeRO stage are checked."""
    return checked(read_json(path), str(path))


def checked(content: dict[str, Any], source: str) -> str:
    """A DeepSpeed config as JSON text. An error in its sections or its stage names `source`."""
    for name in _SECTIONS:
        if not isinstance(content.get(name, {}), dict):
            raise InputError(f'{source}: {name} must be an object, as in {{"{name}": {{}}}}.')
    if zero_stage(text := json.dumps(content)) not in range(4):
        raise InputError(f"{source}: zero_optimization.stage must be 0, 1, 2 or 3.")
    return text


def value_at(text: str, *keys: str) -> Any:
    """The value under these nested keys of a JSON text; None if it is missing or "auto"."""
    value = json.loads(text)
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return None if value == "auto" else value


def zero_stage(text: str) -> int:
    """The ZeRO stage in a DeepSpeed JSON; 0 if it has none."""
    stage: int = value_at(text, "zero_optimization", "stage") or 0
    return stage


def zero_stages(text: str) -> list[int]:
    """The ZeRO stages that keep a DeepSpeed JSON's offloading; all four if it has none."""
    for name, least in (("offload_param", 3), ("offload_optimizer", 1)):
        if value_at(text, "zero_optimization", name, "device") not in (None, "none"):
            return list(range(min(least, zero_stage(text)), 4))
    return list(range(4))


def offloads(text: str) -> bool:
    """True if a DeepSpeed JSON uses ZeRO and offloads parameters or optimizer state."""
    return zero_stages(text)[0] > 0


def without_trackers(path: Path) -> str | None:
    """A DeepSpeed JSON file's text without its trackers; None if it has none or is unreadable."""
    try:
        config = read_json(path)
    except (InputError, OSError):  # the trainer will say so itself
        return None
    kept = {name: value for name, value in config.items() if name not in _TRACKERS}
    return json.dumps(kept, indent=2) + "\n" if kept != config else None


def with_layout(text: str, layout: Layout, is_trial: bool, **sections: dict[str, Any]) -> str:
    """A DeepSpeed JSON with the layout's batch and ZeRO stage, and `sections` merged in.

    In a trial it also has no trackers, and a low initial fp16 loss scale.
    """
    config = json.loads(text)
    # DeepSpeed derives the global batch from the two keys below. If it is stated, DeepSpeed fails
    # wherever it reads the config before the process group exists.
    config.pop("train_batch_size", None)
    config |= {
        "train_micro_batch_size_per_gpu": layout.mbs,
        "gradient_accumulation_steps": layout.micro_batches,
    }
    zero = sections.get("zero_optimization", {}) | {"stage": layout.zero}
    for name, values in (sections | {"zero_optimization": zero}).items():
        config[name] = config.get(name, {}) | values
    if config.get("prescale_gradients") and 0 < layout.zero != zero_stage(text):
        config["prescale_gradients"] = False  # ZeRO refuses it, and only the rounding differs
    if is_trial:
        config = {name: value for name, value in config.items() if name not in _TRACKERS}
        if "fp16" in config:
            power = value_at(text, "fp16", "initial_scale_power")
            power = power if isinstance(power, int) else _TRIAL_SCALE_POWER
            config["fp16"]["initial_scale_power"] = min(power, _TRIAL_SCALE_POWER)
    return json.dumps(config, indent=2) + "\n"
