"""The values of a Hugging Face config, with errors that name the file, the field and the fix."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import TypeAdapter, ValidationError

from tuner.errors import InputError
from tuner.spec.document import read_text

MOST = 2**24  # as in `Count`
_Value = TypeVar("_Value")


def read_json(path: Path, max_mib: int, kind: str) -> Any:
    """Reads a JSON file of at most `max_mib`. `kind` names it in errors."""
    try:
        return json.loads(read_text(path, max_mib, kind))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not JSON: {error}. Is it the whole file?") from None


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


@dataclass(frozen=True)
class Config:
    """A JSON object or a section of one. A value that is missing or null reads as None."""

    values: Mapping[str, Any]
    path: Path
    prefix: str = ""  # of a section's fields, in errors

    @classmethod
    def of(cls, content: Any, path: Path) -> Self:
        """Wraps a file's content, which must be an object."""
        if not isinstance(content, dict):
            raise InputError(
                f'{path}: must hold an object, {{"key": value}}. Is it the right file?'
            )
        return cls(content, path)

    @property
    def family(self) -> str | None:
        """Its `model_type`."""
        return self.text("model_type")

    def over(self, defaults: Mapping[str, Any]) -> Self:
        """The config with `defaults` for the keys that it leaves out. A null stays null."""
        return replace(self, values={**defaults, **self.values})

    def first(self, *names: str) -> str:
        """The first of these keys that has a value, or an empty string."""
        return next((name for name in names if self.values.get(name) is not None), "")

    def section(self, name: str) -> Self:
        """A nested object; an empty one if there is none."""
        values = self._read(name, dict, "an object") or {}
        return replace(self, values=values, prefix=f"{self.prefix}{name}.")

    def count(self, name: str, least: int = 1, most: int = MOST) -> int | None:
        """A whole number in a range."""
        wanted = f"a whole number from {least} to {most:,}"
        value = self._read(name, int, wanted)
        if value is not None and not least <= value <= most:
            raise self.wrong(name, wanted)
        return value

    def needed(self, name: str, least: int = 1) -> int:
        """A whole number that must be there."""
        if (value := self.count(name, least)) is None:
            raise self.missing(name)
        return value

    def length(self, name: str) -> int | None:
        """A number of tokens. It has no upper limit, as it only ever shortens the sequence."""
        value = self.values.get(name)
        if value is not None and (type(value) is not int or value < 1):
            raise self.wrong(name, "a plain whole number above 0")
        return value

    def number(self, name: str) -> float | None:
        """Any number."""
        return self._read(name, float, "a number")

    def flag(self, name: str) -> bool | None:
        """True or false."""
        return self._read(name, bool, "true or false")

    def text(self, name: str) -> str | None:
        """A string."""
        return self._read(name, str, "a name in quotes")

    def listed(self, name: str, kind: type[_Value]) -> list[_Value] | None:
        """A list of strings or of whole numbers."""
        wanted = f"a list of {'names' if kind is str else 'whole numbers'}"
        values = self._read(name, list, wanted)
        if values and any(type(each) is not kind for each in values):
            raise self.wrong(name, wanted)
        return values

    def missing(self, name: str) -> InputError:
        """The error for a field that is left out or null."""
        fix = "Set it, or give the model's whole config."
        return InputError(f"{self.path}: {self.prefix}{name} is missing. {fix}")

    def wrong(self, name: str, wanted: str) -> InputError:
        """The error for a field whose value is not what is `wanted`."""
        value = self.values[name]
        shown = "this list" if isinstance(value, list) else json.dumps(value, default=str)[:60]
        return InputError(
            f"{self.path}: {self.prefix}{name}: must be {wanted}, not {shown}. Correct it."
        )

    def _read(self, name: str, kind: type[_Value], wanted: str) -> _Value | None:
        if (value := self.values.get(name)) is None:
            return None
        if kind is bool or not isinstance(value, bool):  # pydantic would take true for 1
            with suppress(ValidationError, OverflowError):
                found: _Value = _adapter(kind).validate_python(value)  # type: ignore[arg-type]
                return found
        raise self.wrong(name, wanted)
