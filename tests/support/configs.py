"""Configs at the sizes of published models, in the hub's older names and with its omissions."""

from pathlib import Path

from tuner.spec.models.hub import model_of_config
from tuner.spec.models.model import Model


def model_of(config, seq=None, parameters=None, path=Path("config.json")):
    return Model.model_validate(model_of_config(config, path, seq, parameters))


def sizes(family, layers, hidden, heads, kv_heads, ffn, vocab, **rest):
    config = {"model_type": family, "num_hidden_layers": layers, "hidden_size": hidden}
    config |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return config | {"intermediate_size": ffn, "vocab_size": vocab} | rest


def experts(routed, shared, top_k, ffn, dense):
    config = {"n_routed_experts": routed, "n_shared_experts": shared, "num_experts_per_tok": top_k}
    return config | {"moe_intermediate_size": ffn, "first_k_dense_replace": dense}


def nested(family, text):
    return {"model_type": family, "text_config": text}


_GEMMA3_4B = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240}
_GEMMA3_4B |= {"num_hidden_layers": 34, "sliding_window": 1024}
_LLAMA4 = sizes("llama4_text", 48, 5120, 40, 8, 8192, 202048, no_rope_layers=[])
_MAVERICK = _LLAMA4 | {"num_local_experts": 128, "interleave_moe_layer_step": 2}
_GLM = sizes("glm4_moe", 92, 5120, 96, 8, 12288, 151552, head_dim=128, attention_bias=True)
_V3 = sizes("deepseek_v3", 61, 7168, 128, 128, 18432, 129280, num_nextn_predict_layers=1)
_V2_LITE = sizes("deepseek_v2", 27, 2048, 16, 16, 10944, 102400, q_lora_rank=None)
_SMALL = sizes("mistral", 40, 5120, 32, 8, 32768, 131072, head_dim=128, sliding_window=None)
_MINISTRAL = sizes("ministral3", 26, 3072, 32, 8, 9216, 131072, tie_word_embeddings=True)
# Each with the parameters of the text model that transformers builds from it.
PUBLISHED = {
    "deepseek-v2-lite": (_V2_LITE | experts(64, 2, 6, 1408, 1), 15_706_484_224),
    "deepseek-v2": (
        sizes("deepseek_v2", 60, 5120, 128, 128, 12288, 102400) | experts(160, 2, 6, 1536, 1),
        235_741_434_880,
    ),
    "deepseek-v3": (_V3 | experts(256, 1, 8, 2048, 3), 671_026_404_352),
    "kimi-k2": (
        sizes("kimi_k2", 61, 7168, 64, 64, 18432, 163840) | experts(384, 1, 8, 2048, 1),
        1_026_408_209_408,
    ),
    "gemma-2-9b": (sizes("gemma2", 42, 3584, 16, 8, 14336, 256000), 9_241_705_984),
    "gemma-3-1b": (
        sizes("gemma3_text", 26, 1152, 4, 1, 6912, 262144, sliding_window=512),
        999_885_952,
    ),
    "gemma-3-4b": (nested("gemma3", _GEMMA3_4B), 3_880_263_168),
    "gpt-oss-20b": (
        sizes("gpt_oss", 24, 2880, 64, 8, 2880, 201088, num_local_experts=32),
        20_914_757_184,
    ),
    "phi-3-mini": (
        sizes("phi3", 32, 3072, 32, 32, 8192, 32064, sliding_window=2047),
        3_821_079_552,
    ),
    "olmo-2-32b": (
        sizes("olmo2", 64, 5120, 40, 8, 27648, 100352, rope_theta=500000),
        32_234_279_936,
    ),
    "glm-4.5": (_GLM | experts(160, 1, 8, 1536, 3) | {"use_qk_norm": True}, 352_797_814_784),
    "llama-4-scout": (nested("llama4", _LLAMA4), 107_769_861_120),
    "llama-4-maverick": (nested("llama4", _MAVERICK), 400_711_848_960),
    "mistral-small-3.1": (nested("mistral3", _SMALL), 23_572_403_200),
    "ministral-3-3b": (nested("mistral3", _MINISTRAL), 3_429_006_336),
}
