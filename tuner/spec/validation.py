"""From a file's text to typed values, with errors that name file, line, field and fix."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import TypeVar, get_args

from pydantic import BaseModel, ValidationError, create_model
from pydantic_core import ErrorDetails

from tuner.errors import InputError, suggest
from tuner.knobs.knob import Knob
from tuner.knobs.layout import CORE
from tuner.spec.document import Document
from tuner.spec.knob_sections import choices_model, layout_model
from tuner.spec.schema import Spec

Schema = TypeVar("Schema", bound=BaseModel)
_ERRORS_SHOWN = 10


def validated(
    schema: type[Schema], content: Mapping[str, object], documents: Sequence[Document]
) -> Schema:
    """Validates content against a schema, or raises an `InputError` that lists the problems.

    `documents` are where the content came from, the one that wins first.
    """
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        # A misspelt key comes first: it explains the missing one.
        details = sorted(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        problems = [_describe(detail, schema, documents) for detail in details[:_ERRORS_SHOWN]]
        raise InputError("\n".join(problems)) from None


def validated_spec(
    content: Mapping[str, object], documents: Sequence[Document], trainers_knobs: Sequence[Knob]
) -> Spec:
    """Validates a spec whose `knobs`, `baseline` and `layouts` may name the trainer's own knobs."""
    checked = validated(_spec_schema((*CORE, *trainers_knobs)), content, documents)
    return Spec.model_validate(checked.model_dump(exclude_unset=True))


@cache
def _spec_schema(knobs: tuple[Knob, ...]) -> type[Spec]:
    """A spec that takes these knobs and no others."""
    choices, layout = choices_model(knobs), layout_model(knobs)
    return create_model(
        "Spec",
        __base__=Spec,
        knobs=(choices, choices()),
        baseline=(layout | None, None),
        layouts=(tuple[layout, ...], ()),  # type: ignore[valid-type]
    )


def problem_with(detail: ErrorDetails) -> str:
    """Words one of pydantic's errors for the user, to follow the field's name."""
    match detail["type"]:
        case "model_type" | "dict_type":
            return "must be a section: indented `key: value` lines."
        case "value_error":
            return f"{detail['ctx']['error']}."
        case _ if detail["input"] == "":
            return "has no value. Give it one, or remove the line."
        case _:
            wanted = detail["msg"].partition(", unable to")[0].replace("Input should", "must")
            return f"{wanted}, not {str(detail['input'])[:60]!r}."


def _describe(detail: ErrorDetails, schema: type[BaseModel], documents: Sequence[Document]) -> str:
    path = tuple(part for part in detail["loc"] if isinstance(part, str))
    match detail["type"]:
        case "extra_forbidden":
            problem = f"is not a known key. {_known_key_hint(path, schema)}"
        case "missing":
            problem = "is missing. Set it, or start from a preset with `extends`."
        case _:
            problem = problem_with(detail)
    document = next((each for each in documents if path in each.lines), documents[0])
    return str(document.error(document.lines.get(path), f"{'.'.join(path)}: {problem}"))


def sections_of(schema: type[BaseModel]) -> dict[str, type[BaseModel]]:
    """The schema's fields that have keys of their own, with the schema of each."""
    return {
        name: kind
        for name, field in schema.model_fields.items()
        for kind in (field.annotation, *get_args(field.annotation))
        if isinstance(kind, type) and issubclass(kind, BaseModel)
    }


def _known_key_hint(path: tuple[str, ...], schema: type[BaseModel]) -> str:
    """Says where an unknown key belongs, or which known key it resembles."""
    sections = sections_of(schema)
    *section, key = path
    if key in schema.model_fields:
        return "It belongs at the top level, with no indent."
    for name, kind in sections.items():
        if key in kind.model_fields:
            return f"It belongs under `{name}:`."
    siblings = sections[section[0]].model_fields if section else [*schema.model_fields, "extends"]
    return suggest(key, siblings)
