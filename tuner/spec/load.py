"""From a preset's name or a file to its content."""

from pathlib import Path
from typing import Any

import search_spaces
from tuner.errors import InputError, suggest
from tuner.spec.document import MAX_MIB, Document, Value, read_document, read_text
from tuner.spec.models.hub import config_path, is_a_hub_id, model_in
from tuner.spec.schema import Spec
from tuner.spec.validation import sections_of

_SECTIONS = {*sections_of(Spec), "own_knobs", "env"} - {"layouts"}  # an empty one changes nothing


def presets() -> dict[str, Path]:
    """The spec files that ship with tune, by name."""
    folder = Path(search_spaces.__file__).parent
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_spec(source: str, seq: int | None = None) -> tuple[dict[str, Value], list[Document]]:
    """Reads a preset, a spec file or a Hugging Face config, merged with what it extends.

    Returns the content, and the files that it came from with the one that wins first.
    """
    documents = [_spec_for_config(source)] if _names_a_config(source) else _with_ancestors(source)
    content: dict[str, Value] = {}
    for document in reversed(documents):
        content.pop("name", None)  # a preset does not name what extends it
        own = {k: v for k, v in document.content.items() if not (k in _SECTIONS and v == "")}
        if (named := _config_named(own)) is not None:
            content.pop("model", None)  # another model, not changes to the inherited one
            own["model"] = _with_config(*named, document, seq)
        if isinstance(training := own.get("training"), dict):
            own["training"] = _with_absolute_paths(training, document.path.parent)
        content = merged(content, own)
    content.pop("extends", None)
    if seq:
        content = merged(content, {"model": {"seq": seq}})
    content.setdefault("name", documents[0].path.stem)
    return content, documents


def _names_a_config(source: str) -> bool:
    """True if `source` is a Hugging Face config, its folder or a hub id, and not a spec."""
    path = _locate(source, Path())
    if path is None:
        return is_a_hub_id(source, Path())
    if path.is_dir() or path.name == "config.json":
        return True
    return path.suffix.lower() == ".json" and "model_type" in read_text(path, MAX_MIB, "spec")


def _spec_for_config(source: str) -> Document:
    """Makes up a spec for a bare Hugging Face config, with the usual knobs to search."""
    path = Path(source).expanduser()
    name = path.absolute().parent.name if path.name == "config.json" else path.absolute().name
    knobs: dict[str, Value] = {"mbs": ["1", "2", "4", "8"], "interleave": ["1", "2", "4"]}
    knobs |= {"recompute_layers": "1", "sequence_parallel": "free", "cp": ["1", "2", "4", "8"]}
    content = {"name": name.removesuffix(".json"), "model": str(path)}
    return Document(Path(path.name or "."), {**content, "knobs": knobs})


def _config_named(content: dict[str, Value]) -> tuple[Value, dict[str, Value]] | None:
    """The config that `model: NAME` or `model: {config: NAME}` names, and the keys over it."""
    model = content.get("model")
    if isinstance(model, dict) and "config" in model:
        return model["config"], {key: value for key, value in model.items() if key != "config"}
    return (model, {}) if isinstance(model, str) else None


def _with_config(name: Value, own: dict[str, Value], document: Document, seq: int | None) -> Value:
    """Reads the named config as a `model` section, with the spec's `own` keys over it."""
    path = config_path(str(name), document.path.parent, may_download=True)
    if path is None:
        problem = "is neither a config.json, a folder with one, nor a hub id such as org/name"
        raise document.error(document.lines.get(("model",)), f"model: {name!r} {problem}.")
    stated = str(own.get("seq", ""))
    return model_in(path, seq or (int(stated) if stated.isdecimal() else None)) | own


def _with_absolute_paths(training: dict[str, Value], folder: Path) -> dict[str, Value]:
    """Makes the data and checkpoint paths absolute, as the script may be started anywhere."""

    def absolute(value: Value) -> Value:
        if isinstance(value, list):
            return [absolute(each) for each in value]
        is_a_path = value and isinstance(value, str)
        return str((folder / Path(str(value)).expanduser()).absolute()) if is_a_path else value

    return {k: absolute(v) if k in ("data", "checkpoints") else v for k, v in training.items()}


def merged(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """Returns `below` overridden by `above`. Sections are merged key by key."""
    both = below | above
    for key, value in above.items():
        if isinstance(value, dict) and isinstance(below.get(key), dict):
            both[key] = below[key] | value
    return both


def _with_ancestors(source: str) -> list[Document]:
    """The spec, what it extends, and so on."""
    path = _locate(source, Path())
    if path is None:
        raise InputError(_not_found(source))
    documents = [read_document(path)]
    while (parent := documents[-1].content.get("extends")) is not None:
        child = documents[-1]
        line = child.lines["extends",]
        if not isinstance(parent, str):
            raise child.error(line, "extends: name one preset or file.")
        path = _locate(parent, child.path.parent)
        if path is None:
            raise child.error(line, f"extends: {_not_found(parent)}")
        if any(path.samefile(document.path) for document in documents):
            raise child.error(line, f"extends: {parent} leads back to this file. Break the circle.")
        documents.append(read_document(path))
    return documents


def _locate(source: str, folder: Path) -> Path | None:
    if preset := presets().get(source.lower()):
        return preset
    try:
        path = folder / Path(source).expanduser()
        return path if source and path.exists() else None
    except (OSError, RuntimeError):  # not a possible path, or ~someone unknown
        return None


def _not_found(source: str) -> str:
    return f"{source!r} is neither a file nor a preset. {suggest(source.lower(), presets())}"
