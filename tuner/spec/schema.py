"""The spec's fields."""

import re
from typing import Annotated, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tuner.spec.fields import (
    VERSION,
    Count,
    Frozen,
    Precision,
    Recompute,
    Seconds,
    Share,
    Version,
    lower,
)


def _listed(value: object) -> object:
    if isinstance(value, list | tuple):
        if not value:
            raise ValueError("the list is empty; give at least one value")
        return value
    return (value,)


def _listed_or_free(value: object) -> object:
    return None if value is None or lower(value) == "free" else _listed(value)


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
Zero = Annotated[int, Field(ge=0, le=3)]
RecomputeWord = Annotated[Recompute, BeforeValidator(lower)]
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
    zero: Choices[Zero] = None
    recompute: Choices[RecomputeWord] = None
    recompute_layers: Choices[Count] = None
    partition_activations: Choices[bool] = None


class Baseline(Frozen):
    """The layout that the user runs today. A knob that is not named is off."""

    dp: Count | None = None  # the GPUs that are left
    mp: Count = 1
    pp: Count = 1
    gbs: Count | None = None  # the spec's first
    mbs: Count = 1
    interleave: Count = 1
    scatter_gather: bool = False
    zero: Zero = 0
    recompute: RecomputeWord = "none"
    recompute_layers: Count = 1
    partition_activations: bool = False


class TrialLimits(Frozen):
    steps: Count = 3
    max_steps: Count = 6  # while the step time is not stable
    timed_for: Seconds = 60  # steps that add up to this need no more beside them
    shorten: bool = True
    # Optimizer state appears with the first step, so only the second shows the true peak.
    warmup_steps: Annotated[int, Field(ge=2, le=1000)] = 2
    startup_timeout: Seconds = 600
    step_timeout: Seconds = 900

    @property
    def most_steps(self) -> int:
        return max(self.steps, self.max_steps)


class Budget(Frozen):
    trials: Count = 20
    min_gain: Share = 0.0005  # that the next trial must promise; 0 spends the whole budget


class Final(Frozen):
    finalists: Annotated[int, Field(ge=1, le=100)] = 3
    rounds: Annotated[int, Field(ge=1, le=100)] = 2


class Spec(Frozen):
    version: Version = VERSION
    name: Annotated[str, Field(min_length=1, max_length=200)]
    model: Model
    gbs: Annotated[tuple[Count, ...], BeforeValidator(_listed)]
    precision: Annotated[Literal["auto", Precision], BeforeValidator(lower)] = "auto"
    knobs: Knobs = Knobs()
    mp_across_nodes: bool = False
    baseline: Baseline | None = None
    headroom: Share = 0.05
    budget: Budget = Budget()
    trial: TrialLimits = TrialLimits()
    final: Final = Final()
    env: Annotated[dict[str, str], AfterValidator(_exportable)] = Field(default_factory=dict)

    def overridden(
        self, *, gbs: int | None = None, trials: int | None = None, keep_going: bool = False
    ) -> "Spec":
        """With the values that the command line gave."""
        budget = self.budget.model_copy(
            update={
                "trials": trials or self.budget.trials,
                "min_gain": 0.0 if keep_going else self.budget.min_gain,
            }
        )
        return self.model_copy(update={"gbs": (gbs,) if gbs else self.gbs, "budget": budget})
