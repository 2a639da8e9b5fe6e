"""One row of a table. An empty cell is a value that is not known.

A sweep is a group of runs whose layouts compete with each other, such as one study's. A case is a
name for a run's model and layout. A build is the software variant that ran it, such as `nightly`.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from annotated_types import Gt, Interval
from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    ValidationError,
    model_validator,
)

from tuner.knobs.knob import Recompute
from tuner.knobs.layout import CORE_BY_NAME
from tuner.spec.fields import Arch, Count, Frozen, lower
from tuner.spec.validation import problem_with

Figure = Annotated[float, Gt(0)]
Depth = Annotated[int, Interval(ge=1, le=10_000)]
Lower = BeforeValidator(lower)

MODEL_COLUMNS = ("model", "arch", "layers", "hidden", "heads", "seq", "experts", "precision")
SIZE_COLUMNS = ("gpus", "dp", "mp", "pp", "mbs", "gbs")


class Run(Frozen):
    """One run as a table row. Its fields are the columns, in order; stored, so never renamed."""

    model_config = ConfigDict(extra="ignore")

    sweep: str = ""
    framework: str = ""
    gpu: str = ""
    gpu_mem_gib: Figure | None = None
    gpus: Count | None = None
    gpus_per_node: Count | None = None
    arch: Annotated[Arch | None, Lower] = None
    layers: Depth | None = None
    hidden: Count | None = None
    heads: Count | None = None
    kv_heads: Count | None = None
    ffn: Count | None = None
    vocab: Count | None = None
    tied_embeddings: bool | None = None
    seq: Count | None = None
    precision: Annotated[Literal["fp32", "bf16", "fp16", "fp8"] | None, Lower] = None
    flash: bool | None = None
    dp: Count | None = None
    mp: Count | None = None
    pp: Depth | None = None
    cp: Count | None = None
    mbs: Count | None = None
    gbs: Count | None = None
    interleave: Count | None = None
    scatter_gather: bool | None = None
    sequence_parallel: bool | None = None
    zero: Annotated[int, Field(ge=0, le=3)] | None = None
    recompute: Annotated[Recompute | None, Lower] = None
    partition_activations: bool | None = None
    status: Annotated[Literal["ok", "oom", "failed"] | None, Lower] = None
    step_s: Figure | None = None
    mem_alloc_mib: NonNegativeFloat | None = None
    mem_reserved_mib: NonNegativeFloat | None = None
    note: str = ""
    recompute_layers: Count | None = None
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    source: str = ""
    ep: Count | None = None
    experts: Count | None = None
    top_k: Count | None = None
    own: str = ""  # the user's and the trainer's own knobs, as `name=value` words
    model: str = ""  # a name or a size
    case: str = ""
    build: str = ""
    samples_per_s: Figure | None = None
    step_error: NonNegativeFloat | None = None  # the standard error of `step_s`, as a share of it
    tflops: Figure | None = None  # for each device
    head_size: Count | None = None
    mla: bool | None = None  # latent attention, with DeepSeek-V3's ranks
    shared_ffn: Count | None = None
    dense_layers: Count | None = None
    dense_ffn: Count | None = None
    lora_rank: Count | None = None  # on q, k, v and o
    master_weights: bool | None = None

    def knob_values(self) -> dict[str, Any]:
        """Returns the run's stated values of the core knobs (dp, mp, mbs and so on), by name."""
        return self.model_dump(include=set(CORE_BY_NAME), exclude_none=True)

    def own_values(self) -> dict[str, str]:
        """The words of `own`, by name."""
        return dict(word.partition("=")[::2] for word in self.own.split())

    @property
    def has_run(self) -> bool:
        """True if the run has a step time or a throughput, and did not fail."""
        return self.status in ("ok", None) and bool(self.step_s or self.samples_per_s)

    @property
    def peak_mib(self) -> float | None:
        """Peak memory in MiB: the allocated figure, or else the reserved one."""
        return self.mem_alloc_mib or self.mem_reserved_mib


class Row(Run):
    """A run that states enough of its hardware, model and layout to be predicted."""

    gpu: str = Field()
    arch: Annotated[Arch, Lower] = "gpt"
    layers: Depth = Field()
    hidden: Count = Field()
    seq: Count = Field()
    mp: Count = 1
    pp: Depth = 1
    cp: Count = 1
    mbs: Count = Field()
    gbs: Count = Field()
    # Switches that published tables give a column. Any other is in `own`.
    etp: Count | None = None
    compile: bool | None = None

    @model_validator(mode="after")
    def _has_a_size(self) -> Self:
        if self.dp is None and self.gpus is None:
            raise ValueError("dp and gpus are both empty; give one")
        if self.dp is None and (self.gpus or 0) % (self.mp * self.pp * self.cp):
            raise ValueError(f"dp is empty, and mp x pp x cp does not divide gpus {self.gpus}")
        return self

    @property
    def rate(self) -> float:
        """Throughput in samples per second; 0 if the run failed or has no step time."""
        return self.gbs / self.step_s if self.step_s and self.has_run else 0.0


TEXT_COLUMNS = {name for name, field in Row.model_fields.items() if field.annotation is str}
_Kind = TypeVar("_Kind", bound=Run)


class UnreadableError(ValueError):
    """A row or a cell cannot be read. The message says why."""


def validated(kind: type[_Kind], values: Mapping[str, object]) -> _Kind:
    """Returns the run with these values, or raises `UnreadableError` for the first that is bad."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        detail = error.errors()[0]
        problem = "is empty. Fill it in" if detail["type"] == "missing" else problem_with(detail)
        raise UnreadableError(" ".join([*map(str, detail["loc"]), problem.rstrip(".")])) from None
