"""How an option is declared: once, for `--help`, the command line and Python's keywords.

`tune --help` loads this module, so it imports no library until a value is read.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from numbers import Number
from typing import Annotated, Any, get_type_hints

from tuner.errors import InputError, suggest

REQUIRED = ...  # as a default


@dataclass(frozen=True)
class Option:
    """An option or an argument. Its name and its type are those of what it is assigned to."""

    heading: "Heading"
    metavar: str | None
    help: str  # it must state any default
    flags: tuple[str, ...] = ()  # where its name does not give the flag
    default: object = None
    parse: Callable[[str], object] = str  # it raises `ValueError` for wrong text
    limits: Mapping[str, Any] = field(default_factory=dict)  # as `pydantic.Field` takes them
    is_repeated: bool = False

    def read(self, name: str, kind: Any, value: object) -> Any:
        """Checks and converts a value, as the text that a shell would give. None is the default."""
        from pydantic import Field, TypeAdapter, ValidationError

        if value is None and self.default is not REQUIRED:
            return self.default
        checker: TypeAdapter[Any] = TypeAdapter(Annotated[kind, Field(**self.limits)])
        try:
            if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
                return checker.validate_python(self.parse(_text(value)))
            words = [_text(each) for each in value]
            parsed = words if self.is_repeated else self.parse(",".join(words))
            return checker.validate_python(parsed)
        except ValueError as error:
            why = error.errors()[0]["msg"].lower() if isinstance(error, ValidationError) else error
            called = name if self.heading is ARGUMENTS else " or ".join(self.flags_of(name))
            raise InputError(f"{called}: {why}.") from None

    def flags_of(self, name: str) -> tuple[str, ...]:
        """What the command line calls it."""
        return self.flags or (f"--{name.replace('_', '-')}",)


def _text(value: object) -> str:
    if not isinstance(value, str | os.PathLike | Number):
        raise ValueError(f"{value!r} is no text, path or number")
    return str(value)


class Heading(Enum):
    """The headings of `--help`, in their order. Each declares the options under it."""

    ARGUMENTS = "Arguments"
    SCHEDULER = "The scheduler"
    CHECKS = "What to check"
    JOB = "The job"
    TRAINER = "Your own trainer"
    CLUSTER = "Devices"
    BUDGET = "Budget"
    SEARCH = "The search"
    OUTPUT = "Output"
    OTHER = "Options"

    def option(self, metavar: str | None, text: str, *flags: str, **rest: Any) -> Any:
        """Declares an option. `rest` has the other fields of `Option`."""
        return Option(self, metavar, text, flags, **rest)

    def flag(self, text: str, *flags: str) -> Any:
        """Declares an option that takes no value."""
        return self.option(None, text, *flags, default=False)

    def count(self, text: str, most: int | None = None, default: object = None) -> Any:
        """Declares an option that takes a whole number from 1 up."""
        return self.option("N", text, default=default, limits={"ge": 1, "le": most})

    def repeated(self, metavar: str, text: str, *flags: str, default: object = ()) -> Any:
        """Declares an option that takes one value or several."""
        return Option(self, metavar, text, flags, default, lambda one: [one], is_repeated=True)


ARGUMENTS, SCHEDULER, CHECKS, JOB, TRAINER, CLUSTER, BUDGET, SEARCH, OUTPUT, OTHER = Heading


class Options:
    """A call's checked options. A subclass declares them, and an instance has their values."""

    def __init__(self, **given: object) -> None:
        """Raises `InputError` for an unknown name or a wrong value."""
        declared = self.declared()
        for name in given.keys() - declared.keys():
            raise InputError(f"{name}: is no option. {suggest(name, declared)}")
        for name, (kind, option) in declared.items():
            setattr(self, name, option.read(name, kind, given.get(name)))

    @classmethod
    def declared(cls) -> dict[str, tuple[Any, Option]]:
        """Each option's type and declaration, by its name."""
        return {name: (kind, getattr(cls, name)) for name, kind in get_type_hints(cls).items()}
