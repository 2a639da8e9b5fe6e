"""The Hugging Face families whose parameters tune counts exactly, by `model_type`.

The defaults are those of transformers' config classes. A config may leave out any of them.
"""

from dataclasses import replace

from tuner.spec.models.config import COUNT, COUNT_OR_ZERO, FLAG, INTEGERS, NUMBER, TEXT, Config
from tuner.spec.models.family import Family, Keys, head_size, mixture, rope_parameters, windows

_COMMON = {"layers": "num_hidden_layers", "hidden": "hidden_size", "heads": "num_attention_heads"}
_COMMON |= {"ffn": "intermediate_size"}
_TIED = {"tied_embeddings": "tie_word_embeddings"}
_TEXT = _COMMON | _TIED | {"vocab": "vocab_size", "seq": "max_position_embeddings"}
_ROTARY = _TEXT | {"rope_theta": "rope_theta", "norm_eps": "rms_norm_eps"}
LLAMA_KEYS = _ROTARY | {"kv_heads": "num_key_value_heads", "head_size": "head_dim"}
_GPT2 = {"layers": "n_layer", "hidden": "n_embd", "heads": "n_head", "ffn": "n_inner"}
_GPT2 |= {"vocab": "vocab_size", "seq": "n_positions", "positions": "n_positions"}
_GPT2 |= _TIED | {"dropout": "resid_pdrop", "norm_eps": "layer_norm_epsilon"}
_NEOX = _TEXT | {"rotary_share": "rotary_pct", "rope_theta": "rotary_emb_base"}
_NEOX |= {"dropout": "hidden_dropout", "norm_eps": "layer_norm_eps"}
_VIT = _COMMON | {"image": "image_size", "patch": "patch_size", "vocab": "num_labels"}
_VIT |= {"dropout": "hidden_dropout_prob", "norm_eps": "layer_norm_eps"}
_TOP_K = {"top_k": "num_experts_per_tok"}
_MIXTRAL = LLAMA_KEYS | _TOP_K | {"experts": "num_local_experts"}
_NARROW_EXPERTS = _TOP_K | {"ffn": "moe_intermediate_size", "experts": "n_routed_experts"}
_LATENT = {"kv_rank": "kv_lora_rank", "q_rank": "q_lora_rank", "head_size": "qk_nope_head_dim"}
_LATENT |= {"rope_head_size": "qk_rope_head_dim", "value_head_size": "v_head_dim"}
_PARTLY_ROTARY = LLAMA_KEYS | {"rotary_share": "partial_rotary_factor"}
_QWEN3_MOE = LLAMA_KEYS | _NARROW_EXPERTS | {"experts": "num_experts"}
_GLM_KEYS = _PARTLY_ROTARY | _NARROW_EXPERTS
_GLM_KEYS |= {"qkv_bias": "attention_bias", "qk_norm": "use_qk_norm"}
_LLAMA: Keys = {"arch": "llama"}
_NORMED = _LLAMA | {"qk_norm": True}


def _sizes(
    layers: int, hidden: int, heads: int, ffn: int, vocab: int, seq: int, **rest: object
) -> Keys:
    """A config class's defaults, in its names."""
    ours = {"layers": layers, "hidden": hidden, "heads": heads, "ffn": ffn, "vocab": vocab}
    return {_TEXT[key]: value for key, value in (ours | {"seq": seq}).items()} | rest


def _attention_bias(config: Config, model: Keys) -> Keys:
    """Biases on the projections from the hidden size and back to it."""
    if not config.get("attention_bias", FLAG):
        return {}
    if "kv_rank" in model:
        down = model.get("q_rank", 0) + model["kv_rank"] + model["rope_head_size"]
        return {"extra_weights": down + model["hidden"]}
    return {"qkv_bias": True, "extra_weights": model["hidden"]}


def _mlp_bias(config: Config, model: Keys) -> Keys:
    biases = 2 * model.get("ffn", 4 * model["hidden"]) + model["hidden"]
    return {"extra_weights": biases} if config.get("mlp_bias", FLAG) else {}


def _sequential_residual(config: Config, model: Keys) -> Keys:
    return {"variant": True} if config.get("use_parallel_residual", FLAG) is False else {}


def _alternating_window(config: Config, model: Keys) -> Keys:
    return windows(config, model, model["layers"] // 2)


def _qwen_window(config: Config, model: Keys) -> Keys:
    """A window on the layers from `max_window_layers` on. With experts, every layer has it."""
    if not config.get("use_sliding_window", FLAG):
        return {}
    config = config.over({"sliding_window": 4096, "max_window_layers": 28})
    full = 0 if config.family == "qwen3_moe" else config.needed("max_window_layers", COUNT_OR_ZERO)
    return windows(config, model, full)


def _qwen_dense_layers(config: Config, model: Keys) -> Keys:
    step, layers = config.get("decoder_sparse_step", COUNT) or 1, model["layers"]
    sparse = {*range(step - 1, layers, step)} - {*(config.get("mlp_only_layers", INTEGERS) or ())}
    if len(sparse) == layers:
        return {}
    return mixture(model, layers - len(sparse), config.needed("intermediate_size"))


def _unlike_llama(config: Config, model: Keys) -> Keys:
    """Marks an activation, dropout or rope scaling that the built-in trainer would leave out."""
    rope = config.section("rope_scaling").values or rope_parameters(config)
    is_scaled = rope.get("rope_type", rope.get("type", "default")) != "default"
    drops = any(
        config.get(name, NUMBER) for name in ("resid_pdrop", "embd_pdrop", "attention_dropout")
    )
    is_silu = config.get("hidden_act", TEXT) in (None, "silu", "swish")
    return {"variant": True} if is_scaled or drops or not is_silu else {}


def _nested_unlike_llama(config: Config, model: Keys) -> Keys:
    return _unlike_llama(config, model) if config.prefix else {}


def _deepseek_layers(config: Config, model: Keys) -> Keys:
    """Dense layers first, and shared experts in the rest."""
    dense = config.get("first_k_dense_replace", COUNT_OR_ZERO) or 0
    shared = (config.get("n_shared_experts", COUNT_OR_ZERO) or 0) * model["ffn"]
    keys = mixture(model, dense, config.needed("intermediate_size"), shared)
    # DeepSeek's own code honours this frequency, and transformers does not.
    return keys if config.get("moe_layer_freq", COUNT) in (None, 1) else keys | {"rough": True}


def _gemma_norms(config: Config, model: Keys) -> Keys:
    """A norm after attention and one after the MLP, beside the two before them."""
    is_causal = not config.get("use_bidirectional_attention", FLAG)
    return {"extra_weights": 2 * model["hidden"]} | ({} if is_causal else {"rough": True})


def _gemma3_window(config: Config, model: Keys) -> Keys:
    period = config.get("sliding_window_pattern", COUNT) or 6
    return windows(config, model, model["layers"] // period)


def _gpt_oss_extras(config: Config, model: Keys) -> Keys:
    """A sink for each head, and biases on the router and on each expert's three matrices."""
    each_expert = 1 + 2 * model["ffn"] + model["hidden"]
    return {"extra_weights": model["heads"] + model["experts"] * each_expert}


def _olmo_norms(config: Config, model: Keys) -> Keys:
    """Norms over all of the queries and all of the keys, where `qk_norm` has one head's."""
    heads = model["heads"] + model.get("kv_heads", model["heads"])
    return {"extra_weights": heads * head_size(model)}


def _llama4_layers(config: Config, model: Keys) -> Keys:
    """Experts and a shared one in every nth layer. Its norm of queries and keys has no weights."""
    step, layers = config.needed("interleave_moe_layer_step"), model["layers"]
    listed = config.get("moe_layers", INTEGERS)
    sparse = range(step - 1, layers, step) if listed is None else {*listed} & {*range(layers)}
    dense_ffn = config.needed("intermediate_size_mlp")
    return mixture(model, layers - len(sparse), dense_ffn, model["ffn"])


def _llama4_chunks(config: Config, model: Keys) -> Keys:
    """The layers with a rotary embedding attend within chunks, which are taken for a window."""
    full = model["layers"] // config.needed("no_rope_layer_interval")
    has_rope = config.get(
        "no_rope_layers", INTEGERS
    )  # despite the name, 1 marks a layer that has it
    if has_rope:
        full = model["layers"] - sum(map(bool, has_rope[: model["layers"]]))
    return windows(config, model, full, "attention_chunk_size")


_LLAMA_7B = _sizes(32, 4096, 32, 11008, 32000, 2048)
_MISTRAL = _sizes(32, 4096, 32, 14336, 32000, 131072, num_key_value_heads=8, sliding_window=4096)
_PHI3 = _sizes(32, 3072, 32, 8192, 32064, 4096)
_QWEN3 = (_attention_bias, _qwen_window)
# The built-in trainer has these, unless a rule finds a variant or sets a key of `COST_ONLY`.
TRAINED = {
    "gpt2": Family({"arch": "gpt", "dropout": 0.1}, _GPT2),
    "gpt_neox": Family({"arch": "neox", "rotary_share": 0.25}, _NEOX, [_sequential_residual]),
    "llama": Family(_LLAMA, LLAMA_KEYS, [_attention_bias, _mlp_bias], nested=_LLAMA_7B),
    "mistral": Family(_LLAMA, LLAMA_KEYS, [windows, _nested_unlike_llama], nested=_MISTRAL),
    "mixtral": Family(_LLAMA | {"experts": 8}, _MIXTRAL, [windows]),
    "phi3": Family(_LLAMA, _PARTLY_ROTARY, [windows, _unlike_llama], _PHI3),
    "qwen2": Family(_LLAMA | {"qkv_bias": True}, LLAMA_KEYS, [_qwen_window]),
    "qwen3": Family(_NORMED | {"head_size": 128}, LLAMA_KEYS, _QWEN3),
    "qwen3_moe": Family(_NORMED, _QWEN3_MOE, [*_QWEN3, _qwen_dense_layers]),
    "vit": Family({"arch": "vit", "vocab": 2}, _VIT),
}

_V2 = _sizes(32, 4096, 32, 11008, 102400, 2048, rms_norm_eps=1e-6, kv_lora_rank=512)
_V2 |= {"q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_V2 |= {"n_routed_experts": 64, "n_shared_experts": 2, "moe_intermediate_size": 1407}
_V3 = _V2 | _sizes(61, 7168, 128, 18432, 129280, 4096, first_k_dense_replace=3)
_V3 |= {"n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048}
_V3 |= {"num_experts_per_tok": 8}
_GEMMA2 = _sizes(26, 2304, 8, 9216, 256000, 8192, num_key_value_heads=4, head_dim=256)
_GEMMA2 |= {"tie_word_embeddings": True, "sliding_window": 4096, "rms_norm_eps": 1e-6}
_GEMMA3 = _GEMMA2 | {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6}
_GLM = _sizes(46, 4096, 96, 10944, 151552, 131072, num_key_value_heads=8, first_k_dense_replace=1)
_GLM |= {"n_routed_experts": 128, "n_shared_experts": 1, "moe_intermediate_size": 1408}
_GLM |= {"num_experts_per_tok": 8, "partial_rotary_factor": 0.5}
_GPT_OSS = _sizes(36, 2880, 64, 2880, 201088, 131072, num_key_value_heads=8, head_dim=64)
_GPT_OSS |= {"num_local_experts": 128, "num_experts_per_tok": 4, "attention_bias": True}
_GPT_OSS |= {"sliding_window": 128, "rope_theta": 150_000}
_LLAMA4 = _sizes(48, 5120, 40, 8192, 202048, 131072, num_key_value_heads=8, head_dim=128)
_LLAMA4 |= {"num_local_experts": 16, "num_experts_per_tok": 1, "intermediate_size_mlp": 16384}
_LLAMA4 |= {"interleave_moe_layer_step": 1, "no_rope_layer_interval": 4}
_LLAMA4 |= {"attention_chunk_size": 8192, "rope_theta": 500_000}
_MINISTRAL3 = _sizes(34, 4096, 32, 14336, 131072, 262144, num_key_value_heads=8, head_dim=128)
_MINISTRAL3 |= {"rope_theta": 1e6}
_OLMO2 = _LLAMA_7B | {"vocab_size": 50304}
_DEEPSEEK = Family(_LLAMA, _ROTARY | _NARROW_EXPERTS | _LATENT, [_attention_bias, _deepseek_layers])
_GEMMA = (_attention_bias, _gemma_norms)
# Only the cost models know these. Each gets its name as `variant`, so the built-in trainer refuses
# it even at sizes where its blocks are a Llama's.
COSTED = {
    "deepseek_v2": replace(_DEEPSEEK, defaults=_V2),
    "deepseek_v3": replace(_DEEPSEEK, defaults=_V3),
    "gemma2": Family(_LLAMA, LLAMA_KEYS, [*_GEMMA, _alternating_window], _GEMMA2),
    "gemma3_text": Family(_NORMED, LLAMA_KEYS, [*_GEMMA, _gemma3_window], _GEMMA3),
    "glm4_moe": Family(_LLAMA, _GLM_KEYS, [_deepseek_layers], _GLM),
    "gpt_oss": Family(
        _LLAMA, _MIXTRAL, [_attention_bias, _gpt_oss_extras, _alternating_window], _GPT_OSS
    ),
    "kimi_k2": replace(_DEEPSEEK, defaults=_V3),
    "llama4_text": Family(
        _LLAMA, _MIXTRAL, [_attention_bias, _llama4_layers, _llama4_chunks], _LLAMA4
    ),
    "ministral3": Family(_LLAMA, LLAMA_KEYS, [windows], _MINISTRAL3),
    "olmo2": Family(_LLAMA, LLAMA_KEYS, [_attention_bias, _olmo_norms], _OLMO2),
}
# Multimodal families that are read as their text model, and its family where it names none.
WRAPPERS = {"gemma3": "gemma3_text", "llama4": "llama4_text", "mistral3": "mistral"}
