"""What `accelerate launch` would have handed on to a script, from its file and its flags."""

import json
from typing import Any

import yaml

from tuner.errors import InputError
from tuner.spec.document import MAX_MIB, read_text
from tuner.trainers.command import CommandLine

_OPTIONS = (
    *("mixed_precision", "zero_stage", "deepspeed_config_file"),
    *("offload_optimizer_device", "offload_param_device"),
)


def accelerate_settings(line: CommandLine) -> dict[str, Any]:
    """accelerate's settings: its command-line options over its config file. FSDP is refused."""
    launcher, settings = line.launcher_options, dict[str, Any]()
    if name := launcher.value("config_file"):
        path = line.directory / name
        try:
            settings = dict(yaml.safe_load(read_text(path, MAX_MIB, "config file")))
            if settings.get("distributed_type") == "DEEPSPEED":
                settings |= {"zero_stage": 2} | settings.get("deepspeed_config", {})
        except (yaml.YAMLError, TypeError, ValueError):
            raise InputError(f"{path}: is not a config file of accelerate's.") from None
    if launcher.has("use_fsdp") or settings.get("distributed_type") == "FSDP":
        raise InputError(
            "tune replaces accelerate, and cannot carry over its FSDP settings. "
            "Give them to the script, with --fsdp and --fsdp_config."
        )
    if launcher.has("use_deepspeed"):
        settings.setdefault("zero_stage", 2)
    return settings | {name: value for name in _OPTIONS if (value := launcher.value(name))}


def deepspeed_json_of(settings: dict[str, Any]) -> str:
    """The DeepSpeed JSON for the ZeRO stage and the offloading in accelerate's settings."""
    stage = str(settings["zero_stage"])
    if stage not in ("0", "1", "2", "3"):
        raise InputError(f"accelerate's zero_stage must be 0, 1, 2 or 3, not {stage!r}.")
    zero: dict[str, Any] = {"stage": int(stage)}
    for name in ("offload_optimizer", "offload_param"):
        if (device := settings.get(f"{name}_device", "none")) != "none":
            zero[name] = {"device": device}
    halves = {name: {"enabled": "auto"} for name in ("bf16", "fp16")}
    return json.dumps({"zero_optimization": zero, "gradient_clipping": "auto", **halves})


def accelerate_env(line: CommandLine) -> dict[str, str]:
    """The variables by which accelerate tells a script's `Accelerator` how to train."""
    options = line.launcher_options
    settings = accelerate_settings(line) if line.launcher.name == "accelerate" else {}
    values = {
        "ACCELERATE_MIXED_PRECISION": settings.get("mixed_precision"),
        "ACCELERATE_DYNAMO_BACKEND": (options.value("dynamo_backend") or "").upper(),
        "ACCELERATE_DYNAMO_MODE": options.value("dynamo_mode"),
    }
    return {name: str(value) for name, value in values.items() if value}
