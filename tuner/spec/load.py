"""From a preset's name or a file to a `Spec`, with errors that name file, line, field and fix."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

import search_spaces
from tuner.errors import InputError, suggest
from tuner.spec.document import Document, Value, read_document
from tuner.spec.schema import Spec

_SECTIONS = {"model", "knobs", "budget", "trial", "env"}
_ERRORS_SHOWN = 10


def presets() -> dict[str, Path]:
    folder = Path(search_spaces.__file__).parent
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_spec(source: str) -> Spec:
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
    try:
        return Spec.model_validate(content)
    except ValidationError as error:
        problems = [_describe(detail, documents) for detail in _root_errors(error)]
        raise InputError("\n".join(problems[:_ERRORS_SHOWN])) from None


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


def _root_errors(error: ValidationError) -> list[ErrorDetails]:
    """A misspelt key comes first: it explains the missing one."""
    return sorted(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")


def _describe(detail: ErrorDetails, documents: Sequence[Document]) -> str:
    path = tuple(part for part in detail["loc"] if isinstance(part, str))
    match detail["type"]:
        case "extra_forbidden":
            problem = f"is not a known key. {_known_key_hint(path)}"
        case "missing":
            problem = "is missing. Set it, or start from a preset with `extends`."
        case "model_type" | "dict_type":
            problem = "must be a section: indented `key: value` lines."
        case "value_error":
            problem = f"{detail['ctx']['error']}."
        case _ if detail["input"] == "":
            problem = "has no value. Give it one, or remove the line."
        case _:
            wanted = detail["msg"].partition(", unable to")[0].replace("Input should", "must")
            problem = f"{wanted}, not {str(detail['input'])[:60]!r}."
    document = next((each for each in documents if path in each.lines), documents[0])
    return str(document.error(document.lines.get(path), f"{'.'.join(path)}: {problem}"))


def _known_key_hint(path: tuple[str, ...]) -> str:
    sections: dict[str, type[BaseModel]] = {
        name: field.annotation
        for name, field in Spec.model_fields.items()
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)
    }
    *section, key = path
    if key in Spec.model_fields:
        return "It belongs at the top level, with no indent."
    for name, kind in sections.items():
        if key in kind.model_fields:
            return f"It belongs under `{name}:`."
    siblings = sections[section[0]].model_fields if section else [*Spec.model_fields, "extends"]
    return suggest(key, siblings)
