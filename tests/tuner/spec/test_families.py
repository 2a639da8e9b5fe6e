import json
from pathlib import Path

import pytest

from tests.support.configs import PUBLISHED, model_of, nested, sizes
from tuner.adapters.specs import load_spec
from tuner.errors import InputError
from tuner.spec.models.model import COST_ONLY, Model

SIZES = (8, 64, 4, 2, 96, 100)
TINY = {"arch": "llama", "layers": 4, "hidden": 64, "heads": 4, "vocab": 100, "seq": 32}


def loaded(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return load_spec(str(folder), gbs=8, seq=64)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_has_its_parameters(name):
    config, parameters = PUBLISHED[name]
    model = model_of(config, parameters=1)  # which an exact model ignores
    assert (model.parameters, model.rough, model.mtp_layers) == (parameters, False, None)


@pytest.mark.parametrize(
    "config",
    [
        *(sizes(name, *SIZES) for name in ("gemma2", "gemma3_text", "olmo2", "ministral3")),
        sizes("glm4_moe", *SIZES, n_shared_experts=0, first_k_dense_replace=0),
        sizes("llama4_text", *SIZES, moe_layers=[]),
        sizes("llama", *SIZES, attention_bias=True),
        sizes("llama", *SIZES, mlp_bias=True),
        sizes("gpt_neox", *SIZES, use_parallel_residual=False),
        sizes("phi3", *SIZES, resid_pdrop=0.1),
        sizes("phi3", *SIZES, rope_scaling={"type": "longrope"}),
        sizes("phi3", *SIZES, rope_parameters={"rope_type": "longrope"}),
        sizes("phi3", *SIZES, sliding_window=63),
        nested("mistral3", sizes("mistral", *SIZES, hidden_act="gelu")),
        nested("llava", sizes("llama", *SIZES)),
    ],
)
def test_the_built_in_trainer_refuses_what_only_resembles_its_models(config, tmp_path):
    with pytest.raises(InputError, match="the built-in trainer"):
        loaded(config, tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        sizes("phi3", *SIZES, sliding_window=64, resid_pdrop=0.0, rope_scaling=None),
        sizes("qwen3", *SIZES, head_dim=16, sliding_window=8, use_sliding_window=False),
        nested("mistral3", sizes("mistral", *SIZES)),
    ],
)
def test_the_built_in_trainer_takes_what_it_has(config, tmp_path):
    assert loaded(config, tmp_path).model.layers == 8


def test_no_key_that_only_the_cost_models_know_is_on_by_default():
    assert not any(Model.model_fields[name].default for name in COST_ONLY)


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("mistral", {}, (16, None)),
        ("mistral", {"sliding_window": 64}, (None, None)),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"] * 4}, (16, 4)),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 5}, (16, 3)),
        ("qwen2", {"use_sliding_window": True}, (None, None)),
        ("qwen3_moe", {"use_sliding_window": True}, (16, None)),
        ("gemma2", {}, (16, 4)),
        ("gemma3_text", {}, (16, 7)),
        ("llama4_text", {"attention_chunk_size": 32}, (32, 6)),
        ("llama", {}, (None, None)),
    ],
)
def test_a_window_is_on_the_layers_that_have_it(family, settings, expected):
    model = model_of(sizes(family, *SIZES, sliding_window=16) | settings, seq=64)
    assert (model.window, model.window_layers) == expected


def test_only_mistrals_window_shortens_the_default_sequence():
    models = [model_of(sizes(name, *SIZES, sliding_window=16)) for name in ("mistral", "gemma2")]
    assert [(model.seq, model.window) for model in models] == [(16, None), (8192, 16)]


@pytest.mark.parametrize("window", [1, 5, 31, 32, 99])
@pytest.mark.parametrize("layers", [1, None])
def test_attended_is_the_share_of_the_scores_inside_the_mask(window, layers):
    full, ours = Model(**TINY), Model(**TINY, window=window, window_layers=layers)
    inside = sum(min(query + 1, window) for query in range(32)) / sum(range(33))
    share = inside if layers is None else (inside + 3) / 4
    assert ours.architecture.attended == pytest.approx(share)
    saved = full.architecture.flops - ours.architecture.flops
    assert saved == pytest.approx((1 - share) * 12 * 4 * 32 * 32 * 64)


@pytest.mark.parametrize("keys", [{"window_layers": 1}, {"window": 8, "window_layers": 5}])
def test_window_layers_need_a_window_and_that_many_layers(keys):
    with pytest.raises(ValueError, match="window_layers"):
        Model(**TINY, **keys)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ([], "must hold an object"),
        ({}, "model_type is missing"),
        ({"model_type": 3}, "model_type: must be a name"),
        ({"model_type": "gemma3"}, "text_config is missing"),
        (nested("gemma3", []), "text_config: must be an object"),
        (nested("gemma3", {"hidden_size": 0}), "text_config.hidden_size: must be a whole number"),
        (sizes("gemma2", *SIZES, layer_types=["full_attention"]), "each of the 8 layers"),
        (sizes("gpt_oss", *SIZES, num_local_experts=None), "num_local_experts is missing"),
        (sizes("gpt_oss", *SIZES, num_local_experts=2), "top_k 4 must be at most experts 2"),
        (sizes("llama", *SIZES, num_hidden_layers=True), "from 1 to 10,000, not true"),
    ],
)
def test_a_bad_config_is_refused_by_file_and_field(config, message):
    with pytest.raises(InputError, match=rf"^config\.json: .*{message}"):
        model_of(config)


BAD = [None, 0, -1, 1.5, 10**400, 2**24, float("nan"), True, "x", [], [0], [[]], {}, {"a": []}]
MORE = """layer_types sliding_window rope_parameters rope_scaling head_dim moe_layers num_experts
    max_position_embeddings tie_word_embeddings attention_bias mlp_bias no_rope_layers rope_theta
    hidden_act kv_lora_rank mlp_only_layers layers_block_type hybrid_override_pattern text_config"""


@pytest.mark.parametrize("name", [*PUBLISHED, "unknown"])
def test_no_bad_value_gives_a_traceback(name):
    config = PUBLISHED[name][0] if name in PUBLISHED else sizes(name, *SIZES)
    config = config.get("text_config", config)
    for key in {*config, *MORE.split()}:
        for value in BAD:
            try:
                model = model_of(config | {key: value}, path=Path("c.json"))
            except InputError as error:
                message = str(error)
            else:
                message = model.parameters > 0 and "c.json: "
            assert message.startswith("c.json: ")
