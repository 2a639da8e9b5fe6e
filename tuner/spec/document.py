"""A YAML file as nested text, with the line of each field.

Scalars stay text for the schema to read: PyYAML would take `1:30:00` for 5400 and `1e-4` for a
string, and would let a repeated key win in silence.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, Literal, TypeAlias

import webencodings
import yaml

from tuner.errors import InputError
from tuner.knobs.layout import SYNONYMS

MAX_MIB = 1
MAX_DEPTH = 20
MAX_VALUES = 100_000  # with aliases expanded
_TOO_DEEP = f"nests deeper than {MAX_DEPTH} levels. Is it the right file?"

Value: TypeAlias = "str | list[Value] | dict[str, Value]"
FieldPath: TypeAlias = tuple[str, ...]


@dataclass
class Document:
    """One YAML file's content as text, with the line number of each key."""

    path: Path
    content: dict[str, Value] = field(default_factory=dict)
    lines: dict[FieldPath, int] = field(default_factory=dict)

    def error(self, line: int | None, problem: str) -> InputError:
        """Returns an error that names this file and, if it is known, the line."""
        return InputError(f"{self.path}{f', line {line}' if line else ''}: {problem}")


def read_document(path: Path, example: str = "extends: gpt13b") -> Document:
    """Reads a YAML mapping. `example` is a valid line, for the error if the file is no mapping."""
    lines = read_text(path, MAX_MIB, "spec").split("\n")
    text = "\n".join(line.rstrip(" \t\r") for line in lines)
    with parsing(path, text):
        root = yaml.compose(text, Loader=yaml.BaseLoader)
    document, values = Document(path), count(1)
    if not isinstance(root, yaml.MappingNode):
        raise document.error(None, f"must hold `key: value` lines, such as `{example}`.")

    def value_of(node: yaml.Node, place: FieldPath, depth: int) -> Value:
        line = node.start_mark.line + 1
        if next(values) > MAX_VALUES:
            raise document.error(line, f"expands to over {MAX_VALUES} values. List fewer.")
        if depth > MAX_DEPTH:  # as with an alias inside its own anchor
            raise document.error(line, _TOO_DEEP)
        if isinstance(node, yaml.MappingNode):
            return section_of(node, place, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [value_of(item, place, depth + 1) for item in node.value]
        return str(node.value)

    def section_of(node: yaml.MappingNode, place: FieldPath, depth: int) -> dict[str, Value]:
        content: dict[str, Value] = {}
        for key_node, value_node in node.value:
            line, key = key_node.start_mark.line + 1, key_node.value
            if not isinstance(key_node, yaml.ScalarNode):
                raise document.error(line, "a key must be a plain word.")
            if place != ("env",):
                key = key.lower().replace("-", "_")
                key = SYNONYMS.get(key, key)
            here = (*place, key)
            if key in content:
                problem = f"is already set on line {document.lines[here]}. Keep one."
                raise document.error(line, f"{'.'.join(here)} {problem}")
            document.lines[here] = line
            content[key] = value_of(value_node, here, depth)
        return content

    document.content = section_of(root, (), 0)
    return document


@contextmanager
def parsing(path: Path, text: str) -> Iterator[None]:
    """Turns a YAML or JSON parser's error in the file's `text` into one that names the line."""
    located = Document(path).error
    try:
        yield
    except json.JSONDecodeError as error:
        raise located(error.lineno, f"is not JSON: {error.msg}.") from None
    except yaml.MarkedYAMLError as error:
        at = error.problem_mark.index if error.problem_mark else 0
        line = text.count("\n", 0, at) + 1
        if text[at : at + 1] == "\t":
            raise located(line, "YAML allows no tab here. Use spaces.") from None
        raise located(line, f"is not YAML: {error.problem}.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise located(line, "holds a control character. Save it as plain text.") from None
    except RecursionError:
        raise located(None, _TOO_DEEP) from None
    except (ValueError, TypeError):
        raise located(None, "holds a value that cannot be read. Is it the right file?") from None


def decoder(errors: Literal["strict", "replace"]) -> Callable[[bytes, bool], str]:
    """Returns a function from a stream's next bytes, and whether they are its last, to text.

    The stream is UTF-8, unless a byte-order mark says that it is UTF-16.
    """
    decode: Callable[[bytes, bool], str] = webencodings.IncrementalDecoder("utf-8", errors).decode
    return decode


def read_text(path: Path, max_mib: int, kind: str) -> str:
    """Reads a user's file of at most `max_mib`, in UTF-8 or UTF-16. `kind` names it in errors."""
    try:
        with path.open("rb") as file:
            raw = file.read(max_mib * 2**20 + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    if len(raw) > max_mib * 2**20:
        raise InputError(
            f"{path}: is over {max_mib} MiB, the limit for a {kind}. Is it the right file?"
        )
    try:
        return decoder("strict")(raw, True)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: is not UTF-8. Save it as UTF-8.") from None


def read_json(path: Path, max_mib: int = MAX_MIB, kind: str = "JSON file") -> dict[str, Any]:
    """The JSON object in a user's file. Any other content is an input error."""
    text = read_text(path, max_mib, kind)
    with parsing(path, text):
        content = json.loads(text)
    if not isinstance(content, dict):
        raise InputError(f"{path}: must hold one JSON object.")
    return content
