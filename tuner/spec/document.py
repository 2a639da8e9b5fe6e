"""A YAML file as nested text, with the line of each field.

Scalars stay text for the schema to read: PyYAML would take `1:30:00` for 5400 and `1e-4` for a
string, and would let a repeated key win in silence.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

import webencodings
import yaml

from tuner.errors import InputError
from tuner.knobs.layout import SYNONYMS

MAX_MIB = 1
MAX_DEPTH = 20
MAX_VALUES = 100_000  # with aliases expanded
_TOO_DEEP = f"nests deeper than {MAX_DEPTH} levels. A spec needs three."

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
    document = Document(path)
    lines = read_text(path, MAX_MIB, "spec").split("\n")
    text = "\n".join(line.rstrip(" \t\r") for line in lines)
    try:
        _refuse_deep_nesting(text, document)
        root = yaml.compose(text, Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        at = error.problem_mark.index if error.problem_mark else 0
        has_tab = text[at : at + 1] == "\t"
        problem = "YAML allows no tab here. Use spaces" if has_tab else f"not YAML: {error.problem}"
        raise document.error(text.count("\n", 0, at) + 1, f"{problem}.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise document.error(line, "holds a control character. Save it as plain text.") from None
    if not isinstance(root, yaml.MappingNode):
        raise document.error(None, f"must hold `key: value` lines, such as `{example}`.")
    document.content = _Walk(document).mapping(root, (), 0)
    return document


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


def _refuse_deep_nesting(text: str, document: Document) -> None:
    depth = 0
    for event in yaml.parse(text, Loader=yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            mark = event.start_mark
            raise document.error(mark.line + 1 if mark else None, _TOO_DEEP)


@dataclass
class _Walk:
    """Converts YAML nodes to values, normalising keys and recording their lines."""

    document: Document
    values: int = 0

    def value(self, node: yaml.Node, path: FieldPath, depth: int) -> Value:
        self.values += 1
        line = node.start_mark.line + 1
        if self.values > MAX_VALUES:
            raise self.document.error(line, f"expands to over {MAX_VALUES} values. List fewer.")
        if depth > MAX_DEPTH:  # an alias inside its own anchor
            raise self.document.error(line, _TOO_DEEP)
        if isinstance(node, yaml.MappingNode):
            return self.mapping(node, path, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, path, depth + 1) for item in node.value]
        return str(node.value)

    def mapping(self, node: yaml.MappingNode, path: FieldPath, depth: int) -> dict[str, Value]:
        content: dict[str, Value] = {}
        for key_node, value_node in node.value:
            line = key_node.start_mark.line + 1
            if not isinstance(key_node, yaml.ScalarNode):
                raise self.document.error(line, "a key must be a plain word.")
            key = key_node.value
            if path != ("env",):
                key = key.lower().replace("-", "_")
                key = SYNONYMS.get(key, key)
            here = (*path, key)
            if key in content:
                first = self.document.lines[here]
                raise self.document.error(
                    line, f"{'.'.join(here)} is already set on line {first}. Keep one."
                )
            self.document.lines[here] = line
            content[key] = self.value(value_node, here, depth)
        return content
