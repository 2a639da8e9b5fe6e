"""The lines that tune defines: the built-in trainer's, a survey's, and any script's.

A survey is a short run that reports the device's name, memory and measured rates. A reading is one
thing found in a log, such as a step, a memory peak or a setting.
"""

import re
from collections.abc import Iterator
from typing import Annotated, Literal

from annotated_types import Ge
from pydantic import (
    BaseModel,
    Field,
    FiniteFloat,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from tuner.logs.readings import (
    DeviceReport,
    Fact,
    Peak,
    Reader,
    Reading,
    Started,
    Step,
    resolution_after,
)
from tuner.spec.fields import Precision
from tuner.spec.profile import Rate

_MARK = re.compile(r"\[(?:trials|tune)\] (?=\{)")
_RECORD = re.compile(r"\{(?:[^{}]|\{[^{}]*\})*\}")
Size = Annotated[FiniteFloat, Ge(0)]


def _or_none(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    """Turns an invalid value into None, so that the rest of its record is still read.

    A user's script may use the same key for something else.
    """
    try:
        return validate(value)
    except ValidationError:
        return None


class _SurveyLine(BaseModel):
    event: Literal["survey"]
    device: str
    memory_mib: float | None
    precision: Precision
    software: dict[str, str]
    context_mib: float = 0
    rates: dict[str, Rate | None]
    has_probe: bool = False


class _StartLine(BaseModel):
    event: Literal["start"]
    layout: dict[str, bool | int | str] = Field(default_factory=dict)
    model: dict[str, bool | int | float | str] = Field(default_factory=dict)
    device: str | None = None
    precision: str | None = None

    def facts(self) -> Iterator[Fact]:
        stated = {"gpu": self.device, "precision": self.precision, **self.model, **self.layout}
        yield from (Fact(name, value) for name, value in stated.items() if value is not None)


class _StepLine(BaseModel):
    event: Literal["step"] = "step"
    step_s: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    step: int | None = None
    loss: float | None = None
    grad_norm: Annotated[float | None, WrapValidator(_or_none)] = None
    skipped: bool = False
    micro_batches: int | None = None
    mem_alloc_mib: Size | None = None
    mem_reserved_mib: Size | None = None
    context_mib: Size | None = None
    data_wait_s: Size | None = None
    gbs: int | None = None
    gpus: int | None = None
    rank_loss: float | None = None
    rank_tokens: int | None = None


_AnyLine = _SurveyLine | _StartLine | _StepLine
_LINE: TypeAdapter[_AnyLine] = TypeAdapter(_AnyLine)


class OwnLog(Reader):
    """Reads tune's own log format: JSON records after `[trials]` or `[tune]`.

    The built-in trainer and the survey print it, and a user's script may. Invalid records are
    skipped.
    """

    cues = ("[trials] {", "[tune] {")

    def __init__(self) -> None:
        self._steps = 0

    def read(self, line: str) -> Iterator[Reading]:
        for text in _MARK.split(line)[1:]:
            try:
                record = _RECORD.match(text)
                found = _LINE.validate_json(record[0] if record else text)
                yield from self._readings(found, resolution_after("step_s", text))
            except ValidationError:
                continue

    def _readings(self, line: _AnyLine, resolution_s: float) -> Iterator[Reading]:
        """Converts one record to readings. A step that has no number is numbered by counting.

        `resolution_s` is the place value of the last printed digit of its `step_s`.
        """
        if isinstance(line, _StartLine):
            yield Started()
            yield from line.facts()
        elif isinstance(line, _SurveyLine):
            rates = {name: rate for name, rate in line.rates.items() if rate}
            yield DeviceReport(
                *(line.device, line.memory_mib, line.precision, line.software),
                *(line.context_mib, rates, line.has_probe),
            )
        else:
            self._steps += 1
            yield from (
                Fact(name, size) for name in ("gbs", "gpus") if (size := getattr(line, name))
            )
            yield Peak(line.mem_alloc_mib, line.mem_reserved_mib, line.context_mib)
            number = self._steps if line.step is None else line.step
            yield Step(
                number,
                line.step_s,
                line.loss,
                not line.skipped,
                line.micro_batches,
                line.data_wait_s,
                line.grad_norm,
                resolution_s,
                line.rank_loss,
                line.rank_tokens,
            )
