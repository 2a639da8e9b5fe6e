"""The sections of a spec that name knobs. Their fields come from the knobs' declarations."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any, Literal

from annotated_types import Interval
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, create_model

from tuner.knobs.knob import Knob
from tuner.knobs.layout import CORE, CORE_BY_NAME, DP, GBS
from tuner.spec.fields import Count, Frozen, Text, listed, listed_or_free, lower

_RESERVED = (*CORE_BY_NAME, "own", "gpus", "micro_batches", "steps", "scratch")


def _typed(value: object) -> object:
    """Text becomes a number or a switch only if the command would get the same text back."""
    if isinstance(value, str):
        for kind in (int, float):
            with suppress(ValueError):
                if str(kind(value)) == value and math.isfinite(kind(value)):
                    return kind(value)
    return {"true": True, "false": False}.get(value, value) if isinstance(value, str) else value


def _well_named(knobs: dict[str, "OwnValues"]) -> dict[str, "OwnValues"]:
    for name in knobs:
        if not re.fullmatch(r"[a-z_]+", name):
            raise ValueError(f"{name!r} is no name for a knob; use small letters and _")
        if name in _RESERVED:
            raise ValueError(f"{name} is one of tune's own; set it under `knobs`, or rename yours")
    return knobs


OwnValue = Annotated[bool | int | float | Text, BeforeValidator(_typed)]
OwnValues = Annotated[tuple[OwnValue, ...], BeforeValidator(listed)]
OwnKnobs = Annotated[dict[str, OwnValues], AfterValidator(_well_named)]


def _type_of(knob: Knob) -> Any:
    """The pydantic type of one of the knob's values."""
    if knob.is_switch:
        return bool
    if isinstance(knob.default, str):
        return Annotated[Literal[knob.values], BeforeValidator(lower)]
    if knob.values:
        return Annotated[int, Interval(ge=min(knob.values), le=max(knob.values))]
    return Count


def choices_model(knobs: Iterable[Knob]) -> Any:
    """A pydantic model with the values to try for each knob, or None for every valid one."""
    fields: dict[str, Any] = {
        knob.name: (
            Annotated[tuple[_type_of(knob), ...] | None, BeforeValidator(listed_or_free)],  # type: ignore[misc]
            None if knob.is_searched else (knob.default,),
        )
        for knob in knobs
        if knob is not GBS  # it is at the spec's top level
    }
    return create_model("KnobChoices", __base__=Frozen, **fields)


def layout_model(knobs: Iterable[Knob]) -> Any:
    """A pydantic model with one value for each knob. dp and gbs are None where they follow."""
    fields: dict[str, Any] = {
        knob.name: (Count | None, None) if knob in (DP, GBS) else (_type_of(knob), knob.default)
        for knob in knobs
    }
    fields["own"] = (dict[str, OwnValue], Field(default_factory=dict))
    return create_model("NamedLayout", __base__=Frozen, **fields)


class KnobChoices(choices_model(CORE)):  # type: ignore[misc]
    """A spec's `knobs`. Its other keys are the trainer's own knobs."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, tuple[OwnValue, ...] | None]


class NamedLayout(layout_model(CORE)):  # type: ignore[misc]
    """A spec's `baseline`, or one of its `layouts`. Its other keys are the trainer's own knobs."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, OwnValue]

    def as_dict(self) -> dict[str, Any]:
        """The values that it names, with those under `own` beside the others."""
        values: dict[str, Any] = self.model_dump(exclude={"own"}, exclude_none=True) | self.own
        return values
