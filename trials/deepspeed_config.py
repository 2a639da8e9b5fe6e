"""The configuration that DeepSpeed gets: the user's JSON, completed from the flags."""

from typing import Any

from trials.config import Config, ConfigError, Precision

# DeepSpeed's default buckets hold 500M elements whatever the model.
_LARGEST_BUCKET = 100_000_000


def resolve(config: Config, precision: Precision) -> dict[str, Any]:
    """The flags decide batch, precision and ZeRO stage; a JSON that disagrees is refused."""
    layout, shape = config.layout, config.shape
    matrix = shape.hidden * max(shape.ffn, 3 * shape.hidden) // layout.mp
    bucket = min(2 * matrix, _LARGEST_BUCKET)
    defaults = {
        "gradient_clipping": 1.0,
        "fp16": {"loss_scale": 0, "initial_scale_power": 16, "hysteresis": 1},
        "zero_optimization": {
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket,
            "stage3_prefetch_bucket_size": bucket,
            "stage3_max_live_parameters": 3 * bucket,
            "stage3_max_reuse_distance": 3 * bucket,
            "stage3_param_persistence_threshold": max(shape.ffn, 3 * shape.hidden),
        },
    }
    decided: dict[str, Any] = {
        "train_batch_size": layout.gbs * layout.cp,  # it takes cp ranks for dp ranks
        "train_micro_batch_size_per_gpu": layout.mbs,
        "gradient_accumulation_steps": layout.micro_batches,
        "fp16": {"enabled": precision == "fp16"},
        "bf16": {"enabled": precision == "bf16"},
        "zero_optimization": {"stage": layout.zero},
        # This timer synchronises the device at each forward, which would stall the pipeline.
        "timers": {"throughput": {"enabled": False}},
    }
    if layout.pp > 1:
        # Overlap reduces inside the last backward only, and so misses the other chunks.
        decided["zero_optimization"]["overlap_comm"] = False
    _refuse_conflicts(config.deepspeed_json, decided)
    clip = {} if config.clip is None else {"gradient_clipping": config.clip}
    return _merged(_merged(defaults, config.deepspeed_json), decided) | clip


def _merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    merged = base | over
    for key in base.keys() & over.keys():
        if isinstance(base[key], dict) and isinstance(over[key], dict):
            merged[key] = _merged(base[key], over[key])
    return merged


def _refuse_conflicts(given: dict[str, Any], decided: dict[str, Any], path: str = "") -> None:
    for key in sorted(given.keys() & decided.keys()):
        if isinstance(given[key], dict) and isinstance(decided[key], dict):
            _refuse_conflicts(given[key], decided[key], f"{path}{key}.")
        elif given[key] != decided[key]:
            raise ConfigError(
                f"--deepspeed-config has {path}{key} = {given[key]}, but the flags need "
                f"{decided[key]}. Change one of them, or take the key out of the JSON."
            )
