"""A model from a Hugging Face `config.json`: a file, a folder that holds one, or a hub id."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tuner.errors import InputError
from tuner.spec.document import MAX_MIB, read_text

_USUAL_SEQ = 8192  # at most, where the config allows longer and nothing says
_COMMON = {"layers": "num_hidden_layers", "hidden": "hidden_size", "heads": "num_attention_heads"}
_COMMON |= {"ffn": "intermediate_size", "tied_embeddings": "tie_word_embeddings"}
_TEXT = _COMMON | {"vocab": "vocab_size", "seq": "max_position_embeddings"}
LLAMA_KEYS = _TEXT | {"kv_heads": "num_key_value_heads", "head_size": "head_dim"}
LLAMA_KEYS |= {"rope_theta": "rope_theta", "norm_eps": "rms_norm_eps"}
_TOP_K = {"top_k": "num_experts_per_tok"}
_GPT2 = {"layers": "n_layer", "hidden": "n_embd", "heads": "n_head", "ffn": "n_inner"}
_GPT2 |= {"vocab": "vocab_size", "seq": "n_positions", "positions": "n_positions"}
_GPT2 |= {"dropout": "resid_pdrop", "norm_eps": "layer_norm_epsilon"}
_NEOX = _TEXT | {"rotary_share": "rotary_pct", "rope_theta": "rotary_emb_base"}
_NEOX |= {"dropout": "hidden_dropout", "norm_eps": "layer_norm_eps"}
_VIT = _COMMON | {"image": "image_size", "patch": "patch_size", "vocab": "num_labels"}
_VIT |= {"dropout": "hidden_dropout_prob", "norm_eps": "layer_norm_eps"}
_QWEN3 = {"arch": "llama", "qk_norm": True}
# By model_type: what the family has unless its config says otherwise, and our keys in its names.
_FAMILIES: dict[str, tuple[dict[str, Any], dict[str, str]]] = {
    "gpt2": ({"arch": "gpt", "dropout": 0.1}, _GPT2 | {"tied_embeddings": "tie_word_embeddings"}),
    "gpt_neox": ({"arch": "neox", "rotary_share": 0.25}, _NEOX),
    "llama": ({"arch": "llama"}, LLAMA_KEYS),
    "mistral": ({"arch": "llama"}, LLAMA_KEYS),
    "mixtral": (
        {"arch": "llama", "experts": 8},
        LLAMA_KEYS | _TOP_K | {"experts": "num_local_experts"},
    ),
    "qwen2": ({"arch": "llama", "qkv_bias": True}, LLAMA_KEYS),
    "qwen3": (_QWEN3 | {"head_size": 128}, LLAMA_KEYS),
    "qwen3_moe": (
        _QWEN3,
        LLAMA_KEYS | _TOP_K | {"experts": "num_experts", "ffn": "moe_intermediate_size"},
    ),
    "vit": ({"arch": "vit", "vocab": 2}, {k: v for k, v in _VIT.items() if k != "tied_embeddings"}),
}
# Settings that change the parameters or the work, with the only value that is covered.
_ONLY: dict[str, object] = {"mlp_bias": False, "add_cross_attention": False}
_ONLY |= {"use_parallel_residual": True, "qkv_bias": True, "use_sliding_window": False}
_ONLY |= {"num_channels": 3, "decoder_sparse_step": 1, "mlp_only_layers": []}


def is_a_hub_id(name: str, folder: Path) -> bool:
    """True if `name` looks like `org/model`, and not like a mistyped path under `folder`.

    A mistyped path is no reason to go to the network.
    """
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", name)
    is_a_file = name.lower().endswith((".yaml", ".yml", ".json"))
    return bool(match and not is_a_file and not (folder / match[1]).exists())


def config_path(name: str, folder: Path, *, may_download: bool) -> Path | None:
    """Finds the config.json for a file, a folder or a hub id, or returns None if there is none."""
    for path in (folder / name / "config.json", folder / name):
        if path.suffix.lower() == ".json" and path.is_file():
            return path
    if (folder / name).exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        return None
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub as hub

    try:
        if isinstance(cached := hub.try_to_load_from_cache(name, "config.json"), str):
            return Path(cached)
        if may_download and is_a_hub_id(name, folder):
            return Path(hub.hf_hub_download(name, "config.json"))
    except Exception as error:  # its errors have no common base
        if may_download:
            raise InputError(
                f"{name}: the hub gave no config.json ({str(error).strip().splitlines()[0]}). "
                "Check the id, set HF_TOKEN for a gated model, or give the file."
            ) from None
    return None


def model_in(path: Path, seq: int | None = None) -> dict[str, Any]:
    """Reads a Hugging Face config.json, and returns it as a spec's `model` section."""
    try:
        config = json.loads(read_text(path, MAX_MIB, "config"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not JSON: {error}.") from None
    return model_of_config(config, path, seq)


def model_of_config(config: Any, path: Path, seq: int | None) -> dict[str, Any]:
    """A Hugging Face config as a spec's `model` section. An error names `path`."""
    family = config.get("model_type") if isinstance(config, dict) else None
    if not isinstance(family, str) or family not in _FAMILIES:
        raise InputError(
            f"{path}: model_type: {family!r} is not an architecture that tune knows. "
            f"It knows: {', '.join(_FAMILIES)}. Tune another through its own trainer's command."
        )
    fixed, names = _FAMILIES[family]
    config = _in_older_names(config)
    model = fixed | {ours: config[n] for ours, n in names.items() if config.get(n) is not None}
    for ours in {"layers", "hidden", "heads", "vocab"} - model.keys():
        raise InputError(f"{path}: {names[ours]} is missing. Give the model's whole config.")
    if family != "vit":
        stated = model.get("seq"), _window(config)
        limits: list[Any] = [each for each in stated if each is not None]
        for wrong in (each for each in limits if not isinstance(each, int)):
            raise InputError(f"{path}: a length must be a plain whole number, not {wrong!r}.")
        model["seq"] = seq or min([*limits, _USUAL_SEQ])
    _refuse_variants(config, model, path)
    return model


def _in_older_names(config: dict[str, Any]) -> dict[str, Any]:
    """Adds the older names of the keys that transformers 5 moved."""
    rope = rope if isinstance(rope := config.get("rope_parameters"), dict) else {}
    labels = config.get("id2label")
    moved = {
        "rope_theta": rope.get("rope_theta"),
        "rotary_emb_base": rope.get("rope_theta"),
        "rotary_pct": rope.get("partial_rotary_factor"),
        "num_labels": len(labels) if isinstance(labels, dict) else None,
        "num_experts": config.get("num_local_experts"),
    }
    return moved | config


def _window(config: Mapping[str, Any]) -> object:
    """The sliding attention window, for the families that always apply theirs."""
    return config.get("sliding_window") if config["model_type"] in ("mistral", "mixtral") else None


def _refuse_variants(config: Mapping[str, Any], model: Mapping[str, Any], path: Path) -> None:
    """Raises `InputError` for a setting that changes the model in a way that is not covered."""
    only = {**_ONLY, "attention_bias": model["arch"] != "llama"}
    for name, value in only.items():
        if config.get(name) not in (None, value):
            raise InputError(f"{path}: {name}: only {json.dumps(value)} is covered. Change it.")
    window = _window(config)
    if isinstance(window, int) and window < model["seq"]:
        raise InputError(
            f"{path}: sliding_window: a window of {window} in a sequence of {model['seq']} is not "
            f"covered. Give --seq {window} or less."
        )
