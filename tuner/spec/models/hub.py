"""A model from a Hugging Face `config.json`: a file, a folder that holds one, or a hub id."""

import os
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tuner.errors import InputError
from tuner.spec.document import MAX_MIB, read_json
from tuner.spec.models import rough
from tuner.spec.models.config import FLAG, LENGTH, Config
from tuner.spec.models.families import COSTED, TRAINED, WRAPPERS
from tuner.spec.models.family import Keys
from tuner.spec.models.model import Model
from tuner.spec.validation import problem_with

_USUAL_SEQ = 8192  # at most, where the config allows longer and nothing says
_FAMILIES = TRAINED | COSTED
_SECTIONS = ("text_config", "llm_config", "language_config")  # that hold a text model


def is_a_hub_id(name: str, folder: Path) -> bool:
    """True if `name` looks like `org/model`, and not like a mistyped path under `folder`.

    A mistyped path is no reason to go to the network.
    """
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", name)
    is_a_file = name.lower().endswith((".yaml", ".yml", ".json"))
    return bool(match and not is_a_file and not (folder / match[1]).exists())


def config_path(
    name: str, folder: Path, *, may_download: bool, **of_the_hub: str | None
) -> Path | None:
    """Finds the config.json for a file, a folder or a hub id, or returns None if there is none.

    A cached one is looked up by the hub's own `revision` and `cache_dir`.
    """
    for path in (folder / name / "config.json", folder / name):
        if path.suffix.lower() == ".json" and path.is_file():
            return path
    if (folder / name).exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        return None
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub as hub

    try:
        cached = hub.try_to_load_from_cache(name, "config.json", **of_the_hub)
        if isinstance(cached, str):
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


def model_in(path: Path, seq: int | None = None) -> Keys:
    """Reads a Hugging Face config.json, and returns it as a spec's `model` section."""
    return model_of_config(read_json(path, MAX_MIB, "config"), path, seq)


def model_of_config(
    config: Any, path: Path, seq: int | None, parameters: int | None = None
) -> Keys:
    """A Hugging Face config as a spec's `model` section. An error names `path`.

    `path` is the config or its folder. A rough model is scaled to `parameters`, or else to the
    count in the checkpoint's index there. An exact one ignores both.
    """
    whole = Config.of(config, path)
    name, text = _text_model(whole)
    model = _FAMILIES[name].read(text) if name in _FAMILIES else rough.nearest_llama(text)
    if name in COSTED or model.get("variant"):
        model["variant"] = name
    if text is not whole and whole.family not in WRAPPERS:
        model["rough"] = True  # nothing is known of what surrounds the text model
    if name in COSTED and model.get("experts") == 1:
        model["rough"] = True  # one expert still has a router, which a plain MLP does not
    if model["arch"] != "vit":
        # Within Mistral's window, the model is one that the built-in trainer has.
        window = text.get("sliding_window", LENGTH) if name in ("mistral", "mixtral") else None
        model["seq"] = seq or min(model.get("seq", _USUAL_SEQ), window or _USUAL_SEQ, _USUAL_SEQ)
        if model.get("window", 0) >= model["seq"]:
            model = {k: v for k, v in model.items() if k not in ("window", "window_layers")}
    elif not {"image", "patch"} <= model.keys():
        return model  # the spec may have them
    checked = _checked(model, path)
    return model | rough.scale_of(checked, whole, text, parameters) if checked.rough else model


def _text_model(config: Config) -> tuple[str, Config]:
    """The family and the config of the text model, which a multimodal config holds in a section."""
    if not (family := config.family):
        raise config.missing("model_type")
    key = config.first(*_SECTIONS)
    if family in _FAMILIES or not (key or family in WRAPPERS):
        return family, config
    if not key:
        raise config.missing(_SECTIONS[0])
    text = config.section(key)
    name = text.family or WRAPPERS.get(family, "")
    tied = config.get("tie_word_embeddings", FLAG)
    text = text.over({} if tied is None else {"tie_word_embeddings": tied})
    return name, text.over(_FAMILIES[name].nested) if name in _FAMILIES else text


def _checked(model: Keys, path: Path) -> Model:
    """Validates the keys here, so that an error names the config and every caller gets one."""
    try:
        return Model.model_validate(model)
    except ValidationError as error:
        detail = error.errors()[0]
        key = ".".join(map(str, ("model", *detail["loc"])))
        raise InputError(f"{path}: {key}: {problem_with(detail)}") from None
