"""The values of a Hugging Face config, with errors that name the file, the field and the fix."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Generic, Self, TypeVar

from annotated_types import Interval
from pydantic import StrictInt, StrictStr, TypeAdapter, ValidationError

from tuner.errors import InputError

MOST = 2**24  # as in `Count`
_Value = TypeVar("_Value")
_adapter = cache(TypeAdapter)


@dataclass(frozen=True)
class Kind(Generic[_Value]):
    """What a field may hold: a type for pydantic, and the words for it in an error."""

    annotation: Any
    wanted: str


def whole(least: int = 1, most: int = MOST) -> Kind[int]:
    """A whole number in a range."""
    wanted = f"a whole number from {least} to {most:,}"
    return Kind(Annotated[int, Interval(ge=least, le=most)], wanted)


COUNT, COUNT_OR_ZERO = whole(), whole(0)
# A number of tokens has no upper limit, as it only ever shortens the sequence.
LENGTH = Kind[int](Annotated[StrictInt, Interval(ge=1)], "a plain whole number above 0")
NUMBER = Kind[float](float, "a number")
FLAG = Kind[bool](bool, "true or false")
TEXT = Kind[str](str, "a name in quotes")
NAMES = Kind[list[str]](list[StrictStr], "a list of names")
INTEGERS = Kind[list[int]](list[StrictInt], "a list of whole numbers")
_OBJECT = Kind[dict[str, Any]](dict, "an object")


@dataclass(frozen=True)
class Config:
    """A JSON object or a section of one. A value that is missing or null reads as None."""

    values: Mapping[str, Any]
    path: Path
    prefix: str = ""  # of a section's fields, in errors
    asked: set[str] = field(default_factory=set)  # the names that were read, in any copy of it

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
        return self.get("model_type", TEXT)

    def over(self, defaults: Mapping[str, Any]) -> Self:
        """The config with `defaults` for the keys that it leaves out. A null stays null."""
        return replace(self, values={**defaults, **self.values})

    def first(self, *names: str) -> str:
        """The first of these keys that has a value, or an empty string."""
        return next((name for name in names if self.values.get(name) is not None), "")

    def section(self, name: str) -> Self:
        """A nested object; an empty one if there is none."""
        values = self.get(name, _OBJECT) or {}
        return replace(self, values=values, prefix=f"{self.prefix}{name}.")

    def get(self, name: str, kind: Kind[_Value]) -> _Value | None:
        """A field's value, which must be of this kind."""
        self.asked.add(name)
        if (value := self.values.get(name)) is None:
            return None
        if kind is FLAG or not isinstance(value, bool):  # pydantic would take true for 1
            with suppress(ValidationError, OverflowError):
                found: _Value = _adapter(kind.annotation).validate_python(value)
                return found
        raise self.wrong(name, kind.wanted)

    def needed(self, name: str, kind: Kind[int] = COUNT) -> int:
        """A whole number that must be there."""
        if (value := self.get(name, kind)) is None:
            raise self.missing(name)
        return value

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
