"""What `accelerate launch` would have handed on to a script, from its file and its flags."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tuner.command.config_files import read_config
from tuner.command.flags import Flags
from tuner.errors import InputError

# The options of `accelerate launch` that no Trainer has.
OPTIONS = (
    *("config_file", "num_processes", "num_machines", "machine_rank", "main_process_*", "rdzv_*"),
    *("same_network", "multi_gpu", "gpu_ids", "mixed_precision", "num_cpu_threads_per_process"),
    *("use_deepspeed", "deepspeed_*", "zero_stage", "zero3_*", "offload_*_device"),
    *("offload_*_nvme_path", "gradient_clipping", "use_fsdp", "fsdp_[!c]*", "fsdp_cpu_*"),
    *("use_parallelism_config", "parallelism_config_*", "dynamo_*", "fp8_*", "enable_cpu_affinity"),
)
_ENGINES = {"DEEPSPEED": "use_deepspeed", "FSDP": "use_fsdp", "MEGATRON_LM": "use_megatron_lm"}
# The launcher's defaults where they differ from the plugin's, or where the plugin needs them set.
_FSDP_DEFAULTS = {
    "fsdp_version": 1,
    "fsdp_sharding_strategy": "FULL_SHARD",
    "fsdp_reshard_after_forward": True,
    "fsdp_min_num_params": 10**8,
    "fsdp_use_orig_params": True,
    "fsdp_cpu_ram_efficient_loading": True,
    "fsdp_sync_module_states": True,
}
_DEEPSPEED_VARIABLES = {
    "deepspeed_config_file": "ACCELERATE_DEEPSPEED_CONFIG_FILE",
    "deepspeed_moe_layer_cls_names": "ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES",
    "gradient_accumulation_steps": "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
    "gradient_clipping": "ACCELERATE_GRADIENT_CLIPPING",
    "zero3_init_flag": "ACCELERATE_DEEPSPEED_ZERO3_INIT",
    **{
        name: f"ACCELERATE_DEEPSPEED_{name.upper()}"
        for name in (
            *("zero_stage", "zero3_save_16bit_model", "offload_optimizer_device"),
            *("offload_param_device", "offload_optimizer_nvme_path", "offload_param_nvme_path"),
        )
    },
}
VARIABLE_PREFIXES = ("ACCELERATE_", "FSDP_", "PARALLELISM_CONFIG_")


def over_file(options: Flags, env: Mapping[str, str], located: Callable[[str], Path]) -> Flags:
    """The launcher's options over those of its config file or its default file, all as options."""
    env, named = {**os.environ, **env}, options.value("config_file")
    home = env.get("HF_HOME") or Path(env.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    path = located(named) if named else Path(home).expanduser() / "accelerate/default_config.yaml"
    if not named and (options.has("cpu") or not path.is_file()):
        return options
    content, settings = read_config(path), dict[str, Any]()
    for name, value in content.items():
        if isinstance(value, dict):
            start = name.removesuffix("config") if name[:3] in ("fsd", "fp8", "dyn") else ""
            settings |= {start + str(key).removeprefix(start): each for key, each in value.items()}
        else:
            settings[name] = "no" if value is False and name == "mixed_precision" else value
    if not options.has("multi_gpu", *_ENGINES.values()):
        if engine := _ENGINES.get(str(content.get("distributed_type"))):
            settings[engine] = True
        settings["use_parallelism_config"] = bool(content.get("parallelism_config"))
    stated = {
        name: value for name, value in settings.items() if name != "enable_cpu_affinity" or value
    }
    return Flags((*Flags.of(stated).words, *options.words))


def accelerate_env(options: Flags) -> dict[str, str]:
    """The variables by which `accelerate launch` with these options tells a script how to train."""
    if options.is_on("use_megatron_lm"):
        raise InputError(
            "accelerate's Megatron-LM plugin is not carried over. Give Megatron's own command."
        )
    env = _named(options, "ACCELERATE_", "mixed_precision", "dynamo_*")
    if backend := env.get("ACCELERATE_DYNAMO_BACKEND"):
        env["ACCELERATE_DYNAMO_BACKEND"] = "NO" if backend == "false" else backend.upper()
    if options.value("mixed_precision") == "fp8":
        env |= _named(options, "ACCELERATE_", "fp8_*")
        kept = env.pop("ACCELERATE_FP8_OVERRIDE_LINEAR_PRECISION", "").strip("[]()").split(",")
        passes = zip(("FPROP", "DGRAD", "WGRAD"), kept, strict=False) if len(kept) == 3 else ()
        env |= {f"ACCELERATE_FP8_OVERRIDE_{name}": value.strip() for name, value in passes}
    if options.is_on("use_fsdp"):
        fsdp = _named(Flags((*Flags.of(_FSDP_DEFAULTS).words, *options.words)), "", "fsdp_*")
        env |= {name.replace("LAYER_CLS", "CLS"): value for name, value in fsdp.items()}
        env["ACCELERATE_USE_FSDP"] = "true"
    if options.is_on("use_deepspeed"):
        values = {name: options.value(key) for key, name in _DEEPSPEED_VARIABLES.items()}
        env |= {name: value for name, value in values.items() if value}
        env["ACCELERATE_USE_DEEPSPEED"] = "true"
    if options.is_on("use_parallelism_config"):
        env |= _named(options, "", "parallelism_config_*")
        env["ACCELERATE_USE_PARALLELISM_CONFIG"] = "true"
    return env


def _named(options: Flags, prefix: str, *patterns: str) -> dict[str, str]:
    """The matching options as variables: `prefix`, then the option's name in capitals."""
    return {
        prefix + name.replace("-", "_").upper(): options.value(name) or "true"
        for name in options.only(*patterns).names
    }


def is_set(env: Mapping[str, str], name: str) -> bool:
    """True if one of accelerate's variables holds a true value."""
    return env.get(name, "").lower() in ("true", "1", "yes")


def deepspeed_json_of(env: Mapping[str, str]) -> str:
    """The DeepSpeed JSON that accelerate builds from its variables, when it is given no file."""
    stage = env.get("ACCELERATE_DEEPSPEED_ZERO_STAGE", "2")
    if stage not in ("0", "1", "2", "3"):
        raise InputError(f"accelerate's zero_stage must be 0, 1, 2 or 3, not {stage!r}.")
    zero: dict[str, Any] = {"stage": int(stage)}
    for name in ("offload_optimizer", "offload_param"):
        start = f"ACCELERATE_DEEPSPEED_{name.upper()}"
        if (device := env.get(f"{start}_DEVICE", "none")) != "none":
            path = {"nvme_path": env.get(f"{start}_NVME_PATH")} if device == "nvme" else {}
            zero[name] = {"device": device, **path}
    if is_set(env, "ACCELERATE_DEEPSPEED_ZERO3_SAVE_16BIT_MODEL"):
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    clipping = env.get("ACCELERATE_GRADIENT_CLIPPING", "auto")
    try:
        limit = clipping if clipping == "auto" else float(clipping)
    except ValueError:
        raise InputError(f"accelerate's gradient_clipping is no number: {clipping!r}.") from None
    halves = {name: {"enabled": "auto"} for name in ("bf16", "fp16")}
    return json.dumps({"zero_optimization": zero, "gradient_clipping": limit, **halves})
