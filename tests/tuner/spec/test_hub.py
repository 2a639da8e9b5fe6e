import json

import pytest

from tuner.adapters.specs import load_spec
from tuner.errors import InputError

CONFIG = {
    "model_type": "mixtral",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "vocab_size": 32000,
}
CONFIG |= {"num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 14336}
CONFIG |= {"num_local_experts": 8, "max_position_embeddings": 32768, "rope_theta": 1e6}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m").mkdir()
    (tmp_path / "m/config.json").write_text(json.dumps(CONFIG))
    return tmp_path


@pytest.mark.parametrize("source", ["m", "m/config.json", "short.yaml", "long.yaml"])
def test_a_config_serves_as_the_model(folder, source):
    (folder / "short.yaml").write_text("extends: gpt13b\nmodel: m")
    (folder / "long.yaml").write_text("model: {config: m/config.json, seq: 1}")
    assert load_spec(source, gbs=8, seq=4096).model == load_spec("mixtral-8x7b").model


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma2"}, "model.variant: the built-in trainer"),
        ({"model_type": "granite"}, "model.rough: the built-in trainer"),
        ({"mlp_bias": True}, "model.rough: the built-in trainer"),
        ({"sliding_window": 128}, "model.window: the built-in trainer"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"max_position_embeddings": "256"}, "must be a plain whole number"),
        ({"hidden_size": "wide"}, "hidden_size: must be a whole number"),
    ],
)
def test_what_is_not_covered_is_refused_by_name(folder, changes, message):
    (folder / "m/config.json").write_text(json.dumps(CONFIG | changes))
    with pytest.raises(InputError, match=message):
        load_spec("m", gbs=8, seq=4096)


def test_only_a_hub_id_goes_to_the_hub(folder, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *a: asked.append(a) or "m/config.json"
    )
    for mistyped in ("m/other", "specs/mine.yaml", "gpt13"):
        with pytest.raises(InputError, match="neither a file nor a preset"):
            load_spec(mistyped, gbs=8)
    assert load_spec("some-org/model", gbs=8).name == "model"
    assert asked == [("some-org/model", "config.json")]
