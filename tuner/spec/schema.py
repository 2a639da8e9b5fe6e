"""The spec's fields."""

import re
from typing import Annotated, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from tuner.spec.units import parse_duration_s

SPEC_VERSION = 1
MAX_GPUS = 2**20


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: object) -> object:
    if isinstance(value, list | tuple):
        if not value:
            raise ValueError("the list is empty; give at least one value")
        return value
    return (value,)


def _listed_or_free(value: object) -> object:
    return None if value is None or _lower(value) == "free" else _listed(value)


def _seconds(value: object) -> object:
    return parse_duration_s(value) if isinstance(value, str) else value


def _known_version(version: int) -> int:
    if version != SPEC_VERSION:
        raise ValueError(f"this tune reads spec version {SPEC_VERSION}; upgrade it to read others")
    return version


def _exportable(env: dict[str, str]) -> dict[str, str]:
    for name, value in env.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(f"{name!r} is not a variable name; use letters, digits and _")
        if name in _SET_FOR_EACH_RANK:
            raise ValueError(f"{name} is set for each rank by the launcher; remove it")
        if "\0" in value:
            raise ValueError(f"{name} holds a NUL character; remove it")
    return env


_SET_FOR_EACH_RANK = {
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT", "CUDA_VISIBLE_DEVICES"),
}

T = TypeVar("T")
Count = Annotated[int, Field(ge=1, le=2**24)]
Seconds = Annotated[float, BeforeValidator(_seconds), Field(gt=0, le=7 * 24 * 3600)]
Precision = Literal["fp32", "bf16", "fp16"]
Recompute = Literal["none", "selective", "full"]
Choices = Annotated[tuple[T, ...] | None, BeforeValidator(_listed_or_free)]  # None is free


class Model(Frozen):
    layers: Annotated[int, Field(ge=1, le=10_000)]
    hidden: Count
    heads: Count
    ffn: Count | None = None
    vocab: Count
    seq: Count
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0

    @property
    def ffn_size(self) -> int:
        return self.ffn or 4 * self.hidden

    @property
    def parameters(self) -> int:
        hidden, ffn = self.hidden, self.ffn_size
        layer = 4 * hidden * hidden + 2 * hidden * ffn + ffn + 9 * hidden
        return self.layers * layer + (self.vocab + self.seq + 2) * hidden

    @model_validator(mode="after")
    def _heads_divide_hidden(self) -> Self:
        if self.hidden % self.heads:
            raise ValueError(f"hidden {self.hidden} must be a multiple of heads {self.heads}")
        return self


class Knobs(Frozen):
    dp: Choices[Count] = None
    mp: Choices[Count] = None
    pp: Choices[Count] = None
    mbs: Choices[Count] = None
    interleave: Choices[Count] = None
    scatter_gather: Choices[bool] = None
    zero: Choices[Annotated[int, Field(ge=0, le=3)]] = None
    recompute: Choices[Annotated[Recompute, BeforeValidator(_lower)]] = None
    recompute_layers: Choices[Count] = None
    partition_activations: Choices[bool] = None


class TrialLimits(Frozen):
    steps: Count = 3
    # Optimizer state appears with the first step, so only the second shows the true peak.
    warmup_steps: Annotated[int, Field(ge=2, le=1000)] = 2
    startup_timeout: Seconds = 600
    step_timeout: Seconds = 900


class Budget(Frozen):
    trials: Count = 20


class Spec(Frozen):
    version: Annotated[int, AfterValidator(_known_version)] = SPEC_VERSION
    name: Annotated[str, Field(min_length=1, max_length=200)]
    model: Model
    gbs: Annotated[tuple[Count, ...], BeforeValidator(_listed)]
    precision: Annotated[Literal["auto", Precision], BeforeValidator(_lower)] = "auto"
    knobs: Knobs = Knobs()
    mp_across_nodes: bool = False
    budget: Budget = Budget()
    trial: TrialLimits = TrialLimits()
    env: Annotated[dict[str, str], AfterValidator(_exportable)] = {}

    def overridden(self, *, gbs: int | None = None, trials: int | None = None) -> "Spec":
        """With the values that the command line gave."""
        budget = self.budget.model_copy(update={"trials": trials or self.budget.trials})
        return self.model_copy(update={"gbs": (gbs,) if gbs else self.gbs, "budget": budget})
