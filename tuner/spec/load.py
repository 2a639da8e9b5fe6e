"""From a preset's name or a file to its content."""

from pathlib import Path

import search_spaces
from tuner.errors import InputError, suggest
from tuner.spec.document import Document, Value, read_document

_SECTIONS = {"trainer", "model", "knobs", "budget", "trial", "final", "baseline", "env"}


def presets() -> dict[str, Path]:
    folder = Path(search_spaces.__file__).parent
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_spec(source: str) -> tuple[dict[str, Value], list[Document]]:
    """Its content, merged with what it extends; and the files, the one that wins first."""
    documents = _with_ancestors(source)
    content: dict[str, Value] = {}
    for document in reversed(documents):
        content.pop("name", None)  # a preset does not name what extends it
        for key, value in document.content.items():
            inherited = content.get(key, {})
            if key in _SECTIONS and value == "":
                continue
            if isinstance(inherited, dict) and isinstance(value, dict):
                value = inherited | value
            content[key] = value
    content.pop("extends", None)
    content.setdefault("name", documents[0].path.stem)
    return content, documents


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
