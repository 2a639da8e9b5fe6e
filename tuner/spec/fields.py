"""The kinds of value that specs and hardware profiles hold."""

import re
import shlex
from collections.abc import Callable
from typing import Annotated, Literal

from annotated_types import Interval
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    StringConstraints,
    TypeAdapter,
    ValidationError,
)

from tuner.spec.units import LONGEST_S, parse_amount, parse_duration_s, parse_share, parse_size_mib

VERSION = 1
MAX_GPUS = 2**20
# {name}, or {name?text} for text that appears only while the knob is on. ${NAME} is a shell's.
PLACEHOLDER = re.compile(r"(?<!\$)\{([a-z_]+)(?:\?([^{}]*))?\}")
_KEPT_SPACE = "\udfff"  # half a character, which no text holds


class Frozen(BaseModel):
    """An immutable pydantic model that refuses unknown keys, infinity and NaN."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def lower(value: object) -> object:
    """Strips text and puts it in lower case. Other values pass unchanged."""
    return value.strip().lower() if isinstance(value, str) else value


def listed(value: object) -> object:
    """Wraps a single value in a tuple, and refuses an empty list."""
    if not isinstance(value, list | tuple):
        return (value,)
    if not value:
        raise ValueError("the list is empty; give at least one value")
    return value


def listed_or_free(value: object) -> object:
    """Works as `listed`, except that None and the word `free` become None."""
    return None if value is None or lower(value) == "free" else listed(value)


def from_text(parse: Callable[[str], object]) -> BeforeValidator:
    """A validator that parses text, and lets a value of any other type pass."""
    return BeforeValidator(lambda value: parse(value) if isinstance(value, str) else value)


def _known_version(version: int) -> int:
    if version != VERSION:
        raise ValueError(f"this tune reads version {VERSION}; upgrade it to read others")
    return version


def _auto_or_switch(value: object) -> object:
    if lower(value) == "auto":
        return "auto"
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError(f"must be auto, true or false, not {value!r}") from None


AutoOrSwitch = Annotated[Literal["auto"] | bool, BeforeValidator(_auto_or_switch)]
Version = Annotated[int, AfterValidator(_known_version)]
# No `Field` in a shared type: before 2.12, pydantic leaks one field's default through it.
Count = Annotated[int, Interval(ge=1, le=2**24)]
Seconds = Annotated[float, from_text(parse_duration_s), Interval(gt=0, le=LONGEST_S)]
Mebibytes = Annotated[float, from_text(parse_size_mib), Interval(gt=0)]
Amount = Annotated[float, from_text(parse_amount), Interval(gt=0, le=1e30)]
Share = Annotated[float, from_text(parse_share), Interval(ge=0, lt=1)]
Text = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$")]
Arch = Literal["gpt", "neox", "llama", "vit"]
Precision = Literal["fp32", "bf16", "fp16"]


def split_words(line: str) -> list[str]:
    """Splits a command line as a shell does, except that a placeholder stays whole."""
    line = PLACEHOLDER.sub(lambda m: m[0].replace(" ", _KEPT_SPACE), line.replace("\\\n", " "))
    return [word.replace(_KEPT_SPACE, " ") for word in shlex.split(line)]


def words_of(filled: str, word: str) -> list[str]:
    """Returns the arguments that `word` gives, once its placeholders have made it `filled`.

    A `{name?text}` that stood alone gives its text's words, or none. Any other word stays one.
    """
    whole = PLACEHOLDER.fullmatch(word)
    return filled.split() if whole and whole[2] is not None and filled != word else [filled]
