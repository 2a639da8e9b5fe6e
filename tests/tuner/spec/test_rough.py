import json
from pathlib import Path

import pytest

from tests.support.configs import model_of, nested, sizes
from tuner.errors import InputError

CONFIG = sizes("unknown", 8, 64, 4, 2, 96, 100, torch_dtype="bfloat16")
UNSCALED = model_of(CONFIG).parameters
FP8, AWQ = ({"quantization_config": {"quant_method": name}} for name in ("fp8", "awq"))


def write_index(folder, content):
    (folder / "model.safetensors.index.json").write_text(json.dumps(content))


def test_an_unknown_family_with_llamas_keys_is_a_rough_llama():
    config = CONFIG | {"tie_word_embeddings": False}
    rough, llama = model_of(config), model_of(config | {"model_type": "llama"})
    assert (rough.architecture.is_rough, llama.architecture.is_rough) == (True, False)
    assert rough.parameters == llama.parameters
    assert model_of(nested("unknown_vl", config)) == rough


def test_other_names_are_read_and_an_mlp_without_a_gate_keeps_its_weights():
    config = {"model_type": "falcon", "n_layer": 32, "hidden_size": 4544, "n_head": 71}
    model = model_of(config | {"vocab_size": 65024, "multi_query": True})
    assert (model.layers, model.heads, model.kv_heads, model.is_tied) == (32, 71, 1, True)
    assert model.parameters == pytest.approx(6_921_720_704, rel=0.01)


def test_experts_and_linear_attention_are_read():
    moe = {"num_experts": 16, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
    moe |= {"shared_expert_intermediate_size": 40, "full_attention_interval": 4}
    model = model_of(CONFIG | moe, seq=8192)
    assert (model.experts, model.top_k, model.ffn, model.shared_ffn) == (16, 3, 24, 40)
    assert model.architecture.attended == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(
    "layers",
    [{"hybrid_override_pattern": "M-*"}, {"layers_block_type": ["mamba", "mlp", "attention"]}],
)
def test_a_hybrids_layers_are_its_pattern(layers):
    config = {key: value for key, value in CONFIG.items() if key != "num_hidden_layers"}
    assert model_of(config | layers).pattern == "M-*"


def test_scaling_changes_the_weights_and_the_work_and_no_size_that_a_rule_divides():
    plain, scaled = model_of(CONFIG, 16), model_of(CONFIG, 16, 400_001)
    assert scaled.parameters == 400_001
    more_flops = scaled.architecture.flops - plain.architecture.flops
    assert more_flops == pytest.approx(6 * 16 * (400_001 - UNSCALED))
    assert scaled.model_copy(update={"weight_scale": None}) == plain


@pytest.mark.parametrize(
    ("metadata", "settings", "expected"),
    [
        ({"total_parameters": 300_000, "total_size": 2}, {}, 300_000),
        ({"total_size": 800_000}, {}, 400_000),
        ({"total_size": 800_000}, {"dtype": "float32"}, 200_000),
        ({"total_size": 800_000}, {"torch_dtype": None}, UNSCALED),
        ({"total_size": 800_000}, FP8, UNSCALED),
        ({"total_parameters": 300_000}, FP8, 300_000),
        ({"total_parameters": 300_000}, AWQ, UNSCALED),
        (None, {}, UNSCALED),
    ],
)
def test_the_index_gives_the_true_count(tmp_path, metadata, settings, expected):
    write_index(tmp_path, {"metadata": metadata})
    for path in (tmp_path, tmp_path / "config.json"):
        assert model_of(CONFIG | settings, path=path).parameters == expected
        assert model_of(CONFIG | settings, None, 500_000, path).parameters == 500_000


def test_another_models_index_is_not_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_index(tmp_path, {"metadata": {"total_parameters": 300_000}})
    for name in ("a-hub-id", "smaller.json", "x" * 5000):
        assert model_of(CONFIG, path=Path(name)).parameters == UNSCALED


@pytest.mark.parametrize("count", [0, 5, "many", [1], 10**14, 10**400])
def test_a_bad_index_is_named(tmp_path, count):
    write_index(tmp_path, {"metadata": {"total_parameters": count}})
    with pytest.raises(InputError, match=r"index\.json: metadata"):
        model_of(CONFIG, path=tmp_path)


@pytest.mark.parametrize("name", ["num_hidden_layers", "hidden_size", "vocab_size"])
def test_a_config_without_the_plainest_sizes_is_refused(name):
    with pytest.raises(InputError, match=rf"config\.json: {name} is missing.* Set the field"):
        model_of(CONFIG | {name: None})
