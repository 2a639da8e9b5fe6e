"""Models from a config.json, beside the ones that transformers builds from it."""

import pytest
import torch

from tests.support.jobs import built_model
from tuner.trainers.specs import load_spec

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


@pytest.mark.parametrize(
    ("family", "settings", "convert"),
    [
        ("gpt2", {"n_layer": 2, "n_embd": 32, "n_head": 4, "vocab_size": 50}, gpt2_weights),
        ("llama", GROUPED | {"rope_theta": 500.0}, llama_weights),
        ("mixtral", GROUPED | {"num_local_experts": 4}, llama_weights),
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
