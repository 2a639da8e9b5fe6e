"""Models from a config.json, beside the ones that transformers builds from it."""

import json
import random

import pytest
import torch

from tests.support.configs import PUBLISHED, model_of
from tests.support.jobs import built_model
from tuner.adapters.specs import load_spec
from tuner.spec.models.families import COSTED

pytestmark = pytest.mark.system
SMALL = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "vocab_size": 50}
SMALL |= {"intermediate_size": 48, "max_position_embeddings": 16}
GROUPED = SMALL | {"num_key_value_heads": 2}


def theirs_and_ours(family, folder, seq=None, **settings):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, **settings)
    config.save_pretrained(folder)
    kind = "ImageClassification" if family == "vit" else "CausalLM"
    spec = load_spec(str(folder), gbs=1, seq=seq)
    return getattr(transformers, f"AutoModelFor{kind}").from_config(config), spec


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((name, {}) for name in ("gpt2", "gpt_neox", "llama", "mistral", "mixtral", "vit")),
        *((name, {}) for name in ("qwen2", "qwen3", "qwen3_moe")),
        ("qwen3", GROUPED | {"head_dim": 16, "tie_word_embeddings": True}),
        ("vit", {"num_labels": 1000, "image_size": 384}),
    ],
    ids=str,
)
def test_the_parameter_counts_match(family, settings, tmp_path):
    with torch.device("meta"):
        theirs, spec = theirs_and_ours(family, tmp_path, None if family == "vit" else 8, **settings)
        counts = [sum(p.numel() for p in m.parameters()) for m in (theirs, built_model(spec))]
    assert counts == [spec.model.parameters] * 2


def assert_counted_exactly(content):
    """Checks a config as it is given, and as transformers writes it in full and in short."""
    transformers = pytest.importorskip("transformers")
    settings = json.loads(json.dumps(content).replace("kimi_k2", "deepseek_v3"))
    config = transformers.AutoConfig.for_model(**settings)
    text = config.get_text_config()
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(text)
    count = sum(p.numel() for p in theirs.parameters())
    for form in (content, config.to_dict(), json.loads(config.to_json_string())):
        model = model_of(form, seq=2**20)
        assert (model.parameters, model.rough) == (count, False)
        if types := getattr(text, "layer_types", None):
            windowed = (model.window_layers or model.layers) if model.window else 0
            assert windowed == len(types) - types.count("full_attention")


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_size_is_counted_exactly(name):
    assert_counted_exactly(PUBLISHED[name][0])


def odd_sizes(family, seed):
    draw = random.Random(f"{family} {seed}")
    pick, flip = draw.randint, lambda: draw.random() < 0.5
    kv_heads, layers = pick(1, 3), pick(2, 9)
    heads = kv_heads * pick(1, 3)
    config = {"model_type": family, "num_hidden_layers": layers, "vocab_size": pick(50, 99)}
    config |= {"hidden_size": 4 * heads * pick(2, 5), "intermediate_size": pick(9, 99)}
    config |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "pad_token_id": 0}
    config |= {"tie_word_embeddings": flip()} | ({"head_dim": 4 * pick(2, 9)} if flip() else {})
    if family not in ("phi3", "ministral3", "mistral", "qwen2"):
        config["attention_bias"] = flip()
    experts = {"moe_intermediate_size": pick(5, 33), "num_experts_per_tok": pick(1, 3)}
    deepseek = experts | {"n_routed_experts": pick(3, 9), "n_shared_experts": pick(1, 3)}
    deepseek |= {"first_k_dense_replace": pick(0, layers)}
    latent = {"kv_lora_rank": pick(5, 33), "q_lora_rank": draw.choice([None, pick(5, 33)])}
    latent |= {"qk_nope_head_dim": pick(5, 33), "qk_rope_head_dim": 2 * pick(2, 9)}
    latent |= {"v_head_dim": pick(5, 33), "num_key_value_heads": heads}
    local = {"num_local_experts": pick(3, 9), "num_experts_per_tok": pick(1, 3)}
    window = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": pick(0, layers)}
    own = {
        "deepseek_v2": deepseek | latent,
        "deepseek_v3": deepseek | latent,
        "gemma3_text": {"sliding_window_pattern": pick(1, 4)},
        "glm4_moe": deepseek | {"use_qk_norm": flip()},
        "gpt_oss": local,
        "llama": {"mlp_bias": flip()},
        "llama4_text": local
        | {"interleave_moe_layer_step": pick(1, 3), "intermediate_size_mlp": pick(9, 99)}
        | {"no_rope_layer_interval": pick(1, 4)},
        "qwen2": window,
        "qwen3": window,
        "qwen3_moe": experts
        | {"num_experts": pick(3, 9), "decoder_sparse_step": pick(1, 3), "mlp_only_layers": [1]},
    }
    return config | own.get(family, {})


@pytest.mark.parametrize(
    "family",
    [
        *("deepseek_v2", "deepseek_v3", "gemma2", "gemma3_text", "glm4_moe", "gpt_oss", "llama"),
        *("llama4_text", "ministral3", "mistral", "olmo2", "phi3", "qwen2", "qwen3", "qwen3_moe"),
    ],
)
def test_odd_sizes_are_counted_exactly(family):
    for seed in range(6):
        assert_counted_exactly(odd_sizes(family, seed))


@pytest.mark.parametrize("family", [name for name in COSTED if name != "kimi_k2"] + ["phi3"])
def test_what_a_config_leaves_out_is_its_classes_default(family):
    assert_counted_exactly({"model_type": family})


@pytest.mark.parametrize(
    "family", ["qwen3_next", "qwen3_5", "qwen3_5_moe", "falcon", "jamba", "gptj", "qwen2_moe"]
)
def test_a_rough_model_is_within_a_tenth_before_it_is_scaled(family):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config.get_text_config())
    count = sum(p.numel() for p in theirs.parameters())
    assert model_of(config.to_dict()).parameters == pytest.approx(count, rel=0.1)
    assert model_of(config.to_dict(), parameters=count).parameters == count


def by_group(model, q, k, v):
    groups = model.kv_heads or model.heads
    return torch.cat([part.unflatten(0, (groups, -1)) for part in (q, k, v)], 1).flatten(0, 1)


def gpt2_weights(state, model):
    names = {"embeddings.tokens": "wte", "embeddings.positions": "wpe", "head.norm": "ln_f"}
    parts = {"attention_norm": "ln_1", "attention.qkv": "attn.c_attn", "mlp_norm": "ln_2"}
    parts |= {"attention.out": "attn.c_proj", "mlp.up": "mlp.c_fc", "mlp.out": "mlp.c_proj"}
    for layer in range(model.layers):
        names |= {f"blocks.{layer}.{ours}": f"h.{layer}.{theirs}" for ours, theirs in parts.items()}
    weights = {"head.logits.weight": state["lm_head.weight"]}
    for ours, theirs in names.items():
        for kind in ("weight", "bias"):
            if (value := state.get(f"transformer.{theirs}.{kind}")) is not None:
                value = value.t() if ".c_" in theirs else value
                weights[f"{ours}.{kind}"] = (
                    by_group(model, *value.chunk(3)) if "qkv" in ours else value
                )
    return weights


def llama_weights(state, model):
    names = {"embeddings.tokens": "model.embed_tokens", "head.norm": "model.norm"}
    weights = {ours: state[f"{theirs}.weight"] for ours, theirs in names.items()}
    weights["head.logits"] = state["lm_head.weight"]
    for layer in range(model.layers):
        start = f"model.layers.{layer}."
        own = {k.removeprefix(start).removesuffix(".weight"): v for k, v in state.items()}
        block = {
            "attention_norm": own["input_layernorm"],
            "attention.qkv": by_group(model, *(own[f"self_attn.{x}_proj"] for x in "qkv")),
            "attention.out": own["self_attn.o_proj"],
            "mlp_norm": own["post_attention_layernorm"],
        }
        if model.experts == 1:
            mlps = {"mlp": [own[f"mlp.{name}_proj"] for name in ("gate", "up", "down")]}
        else:
            block["mlp.router"] = own["mlp.gate"]
            both = zip(own["mlp.experts.gate_up_proj"], own["mlp.experts.down_proj"], strict=True)
            mlps = {f"mlp.experts.{n}": [*up.chunk(2), down] for n, (up, down) in enumerate(both)}
        for name, (gate, up, down) in mlps.items():
            block |= {f"{name}.up": torch.stack([gate, up], 1).flatten(0, 1), f"{name}.out": down}
        weights |= {f"blocks.{layer}.{name}": value for name, value in block.items()}
    return {f"{name}.weight": value for name, value in weights.items()}


def phi3_weights(state, model):
    size = model.hidden // model.heads
    qkv = [size * heads for heads in (model.heads, model.kv_heads, model.kv_heads)]
    for name, value in list(state.items()):
        if "qkv" in name:
            parts = zip("qkv", value.split(qkv), strict=True)
            state |= {name.replace("qkv", part): each for part, each in parts}
        elif "gate_up" in name:
            parts = zip(("gate", "up"), value.chunk(2), strict=True)
            state |= {name.replace("gate_up", part): each for part, each in parts}
    return llama_weights(state, model)


@pytest.mark.parametrize(
    ("family", "settings", "convert"),
    [
        ("gpt2", {"n_layer": 2, "n_embd": 32, "n_head": 4, "vocab_size": 50}, gpt2_weights),
        ("llama", GROUPED | {"rope_theta": 500.0}, llama_weights),
        ("mixtral", GROUPED | {"num_local_experts": 4}, llama_weights),
        ("phi3", GROUPED | {"partial_rotary_factor": 0.75, "pad_token_id": 0}, phi3_weights),
    ],
)
def test_the_same_weights_give_the_same_logits(family, settings, convert, tmp_path):
    torch.manual_seed(0)
    theirs, spec = theirs_and_ours(family, tmp_path, 16, **settings)
    for parameter in theirs.parameters():  # large enough for every part to matter
        torch.nn.init.normal_(parameter, std=0.3)
    ours, tokens, logits = built_model(spec).eval(), torch.randint(50, (2, 16)), []
    ours.load_state_dict(convert(theirs.state_dict(), spec.model))
    ours.head.logits.register_forward_hook(lambda _, x, y: logits.append(y))
    ours(tokens, tokens, 0)
    torch.testing.assert_close(logits[0], theirs.eval()(tokens).logits.flatten(0, 1))
