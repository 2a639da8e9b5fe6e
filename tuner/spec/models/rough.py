"""A family that tune does not know, read as the nearest Llama and scaled to its true size."""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tuner.errors import InputError
from tuner.spec.document import read_json
from tuner.spec.models.config import COUNT_OR_ZERO, FLAG, INTEGERS, MOST, NAMES, TEXT, Config, whole
from tuner.spec.models.family import Keys, head_size, mixture, window_keys, without_unset
from tuner.spec.models.model import MOST_LAYERS, MOST_SCALE, Model

_INDEX = "model.safetensors.index.json"
_INDEX_MIB = 64  # it names every tensor, and so every expert
_MOST_PARAMETERS = 10**15
_DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
_USUAL_HEAD_SIZE = 128
# Linear attention and state-space kernels work on chunks of about this many tokens.
_RECURRENT_CHUNK = 64
_FULL = ("full_attention", "attention")
_SYMBOLS = {"mlp": "-", "moe": "E"} | dict.fromkeys(_FULL, "*")  # of `Model.pattern`
# The names that configs have for each size, the most usual first.
_ALIASES = {
    "layers": "num_hidden_layers n_layer n_layers num_layers decoder_layers",
    "hidden": "hidden_size n_embd d_model n_embed dim model_dim emb_dim",
    "vocab": "vocab_size padded_vocab_size",
    "heads": "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads",
    "kv_heads": "num_key_value_heads num_kv_heads n_head_kv kv_n_heads multi_query_group_num",
    "head_size": "head_dim kv_channels d_kv attention_head_dim",
    "ffn": "intermediate_size ffn_hidden_size n_inner ffn_dim d_ff decoder_ffn_dim hidden_dim",
    "seq": "max_position_embeddings n_positions max_seq_len seq_length max_sequence_length n_ctx",
    "experts": "num_experts num_local_experts n_routed_experts moe_num_experts",
    "top_k": "num_experts_per_tok num_experts_per_token top_k_experts moe_top_k moe_topk moe_k",
    "expert_ffn": "moe_intermediate_size expert_intermediate_size expert_ffn_hidden_size",
    "shared_ffn": "shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size",
    "shared_experts": "n_shared_experts num_shared_experts moe_num_shared_experts",
    "dense_layers": "first_k_dense_replace num_dense_layers",
    "sparse_step": "decoder_sparse_step expert_layer_period",
    "window": "sliding_window sliding_window_size attention_chunk_size window_size",
    "q_rank": "q_lora_rank",
    "kv_rank": "kv_lora_rank",
    "key_size": "qk_nope_head_dim",
    "rope_head_size": "qk_rope_head_dim",
    "value_head_size": "v_head_dim",
}


def nearest_llama(config: Config) -> Keys:
    """The keys of a spec's `model`, from the sizes that most configs have under some name."""
    for section in ("attn_config", "ffn_config"):  # as in MPT and DBRX
        config = config.over(config.section(section).values)
    if pattern := _pattern(config):
        config = config.over({"num_hidden_layers": len(pattern)})
    layers = _needed(config, "layers", MOST_LAYERS)
    hidden, vocab = _needed(config, "hidden"), _needed(config, "vocab")
    heads = _size(config, "heads", 1) or max(1, hidden // _USUAL_HEAD_SIZE)
    model: Keys = {"arch": "llama", "rough": True, "hidden": hidden, "vocab": vocab, "heads": heads}
    model |= {
        "layers": layers * (2 if config.get("is_encoder_decoder", FLAG) else 1),
        "seq": _size(config, "seq", most=_MOST_PARAMETERS),
        "head_size": _size(config, "head_size"),
        # transformers 4 leaves this key out where it is true.
        "tied_embeddings": config.get("tie_word_embeddings", FLAG) is not False,
    }
    model |= _attention(config, model) | _mlp(config, model)
    return without_unset(model | ({"pattern": pattern} if pattern else _window(config, model)))


def _pattern(config: Config) -> str | None:
    """The layers of a hybrid such as Nemotron-H, in which an MLP is a layer of its own."""
    types = config.get("layers_block_type", NAMES) or []
    if {"mlp", "moe"} & {*types}:
        return "".join(_SYMBOLS.get(each, "M") for each in types)
    return config.get("hybrid_override_pattern", TEXT)


def _size(config: Config, key: str, least: int = -1, most: int = MOST) -> int | None:
    """A size under any of its names. 0 and -1 mean none; of a list by layer, the largest."""
    name = config.first(*_ALIASES[key].split())
    if isinstance(config.values.get(name), list) and (each := config.get(name, INTEGERS)):
        config = replace(config, values={name: max(each)})
    value = config.get(name, whole(least, most))
    return value if value and value > 0 else None


def _needed(config: Config, key: str, most: int = MOST) -> int:
    if (value := _size(config, key, 1, most)) is None:
        raise InputError(
            f"{config.path}: {config.prefix}{_ALIASES[key].split()[0]} is missing. tune does not "
            "know this family, and needs its layers, hidden size and vocabulary to estimate it. "
            "Set the field, or describe the model in a spec."
        )
    return value


def _attention(config: Config, model: Keys) -> Keys:
    if rank := _size(config, "kv_rank"):
        keys = {key: _size(config, key) for key in ("q_rank", "rope_head_size", "value_head_size")}
        return keys | {"kv_rank": rank, "head_size": _size(config, "key_size") or head_size(model)}
    # Falcon's newer models keep `multi_query` on, and ignore it.
    has_one = config.get("multi_query", FLAG) and not config.get("new_decoder_architecture", FLAG)
    stated = 1 if has_one else _size(config, "kv_heads")
    kv_heads = stated if stated and model["heads"] % stated == 0 else None
    return {"kv_heads": kv_heads, "head_size": head_size(model)}


def _window(config: Config, model: Keys) -> Keys:
    """The layers without full attention. A recurrent one is taken for a short window."""
    layers = model["layers"]
    window = _size(config, "window", most=_MOST_PARAMETERS)
    window = None if config.get("use_sliding_window", FLAG) is False else window
    if types := config.get(config.first("layer_types", "layers_block_type"), NAMES):
        others = [each for each in types if each not in _FULL]
        is_recurrent = any("attention" not in each or "linear" in each for each in others)
        count = round(layers * len(others) / len(types))
    elif interval := config.get(
        config.first("full_attention_interval", "attn_layer_period"), COUNT_OR_ZERO
    ):
        is_recurrent, count = True, layers - layers // interval
    else:
        is_recurrent, count = not _size(config, "heads"), layers
    window = window or (_RECURRENT_CHUNK if is_recurrent else None)
    return window_keys(model, window, layers - count) if window else {}


def _mlp(config: Config, model: Keys) -> Keys:
    stated, experts = _size(config, "ffn"), _size(config, "experts") or 1
    ffn = stated or 4 * model["hidden"]
    if experts == 1 or config.get("is_moe", FLAG) is False:
        if stated and _is_gated(config):
            return {"ffn": ffn}
        # Three matrices with the weights of two. The same values of mp still divide the width.
        step = math.gcd(ffn, model["heads"])
        return {"ffn": step * max(1, round(2 * ffn / 3 / step))}
    narrow, layers = _size(config, "expert_ffn") or ffn, model["layers"]
    shared = _size(config, "shared_ffn") or (_size(config, "shared_experts") or 0) * narrow
    dense = _size(config, "dense_layers") or layers - layers // (_size(config, "sparse_step") or 1)
    keys = {"ffn": narrow, "experts": experts, "top_k": min(_size(config, "top_k") or 2, experts)}
    return keys | mixture(model, dense, ffn, shared)


def _is_gated(config: Config) -> bool:
    """Guesses whether the MLP has a gate: nearly every model with RMSNorm or SiLU does."""
    names = ("feed_forward_proj", "hidden_act", "activation_function", "activation")
    activation = config.values.get(config.first(*names))
    if not isinstance(activation, str):
        return True
    if any(part in activation for part in ("silu", "swish", "glu", "gated")):
        return True
    return "rms_norm_eps" in config.values and "gelu" in activation


def scale_of(model: Model, outer: Config, text: Config, parameters: int | None) -> Keys:
    """The `weight_scale` that gives the model its true number of parameters, if that is known."""
    source = f"{outer.path}: the trainer counted"
    if parameters is None and (index := _index_beside(outer.path)):
        source = f"{index}: metadata gives"
        parameters = _indexed_parameters(index, outer.over(text.values))
    if parameters is None:
        return {}
    layer = model.architecture.layer
    matrices = model.layers * (layer.split_weights + layer.expert_weights)
    scale = 1 + (min(parameters, _MOST_PARAMETERS) - model.parameters) / matrices
    if not 1 / MOST_SCALE <= scale <= MOST_SCALE:
        raise InputError(
            f"{source} {parameters:,} parameters, but the config's sizes give about "
            f"{model.parameters:,}. Check that both are the same model's, or describe it in a spec."
        )
    return {"weight_scale": scale}


def _index_beside(path: Path) -> Path | None:
    """The checkpoint's index. It says nothing of a config under another name in its folder."""
    index = (path.parent if path.name == "config.json" else path) / _INDEX
    with suppress(OSError):  # `path` may be only a model's name
        return index if index.is_file() else None
    return None


def _indexed_parameters(index: Path, config: Config) -> int | None:
    metadata = Config(read_json(index, _INDEX_MIB, "checkpoint's index"), index).section("metadata")
    quantized = config.section("quantization_config")
    if quantized.values and quantized.get("quant_method", TEXT) != "fp8":
        return None  # several weights are packed into each element
    if count := metadata.get("total_parameters", whole(most=_MOST_PARAMETERS)):
        return count
    size = metadata.get("total_size", whole(most=_MOST_PARAMETERS))
    element = _DTYPE_BYTES.get(config.get(config.first("dtype", "torch_dtype"), TEXT) or "")
    return size // element if size and element and not quantized.values else None
