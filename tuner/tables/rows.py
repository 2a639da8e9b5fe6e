"""One row of a table. An empty cell is a value that is not known."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, NonNegativeFloat, model_validator

from tuner.spec.fields import Count, Frozen, Recompute, lower

Figure = Annotated[float, Field(gt=0)]
Lower = BeforeValidator(lower)


class Row(Frozen):
    """The columns, in the order in which they are written. Others are ignored."""

    model_config = ConfigDict(extra="ignore")

    sweep: str = ""
    framework: str = ""
    gpu: str
    gpu_mem_gib: Figure | None = None
    gpus: Count | None = None
    gpus_per_node: Count | None = None
    arch: Annotated[Literal["gpt", "llama"], Lower] = "gpt"
    layers: Annotated[int, Field(ge=1, le=10_000)]
    hidden: Count
    heads: Count | None = None
    kv_heads: Count | None = None
    ffn: Count | None = None
    vocab: Count | None = None
    tied_embeddings: bool | None = None
    seq: Count
    precision: Annotated[Literal["fp32", "bf16", "fp16", "fp8"] | None, Lower] = None
    flash: bool | None = None
    dp: Count | None = None
    mp: Count = 1
    pp: Annotated[int, Field(ge=1, le=10_000)] = 1
    cp: Count = 1
    mbs: Count
    gbs: Count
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

    @model_validator(mode="after")
    def _has_a_size(self) -> Self:
        if self.dp is None and self.gpus is None:
            raise ValueError("dp and gpus are both empty; give one")
        if self.dp is None and (self.gpus or 0) % (self.mp * self.pp * self.cp):
            raise ValueError(f"dp is empty, and mp x pp x cp does not divide gpus {self.gpus}")
        return self

    @property
    def samples_per_s(self) -> float:
        """0 for a run that did not end well."""
        return self.gbs / self.step_s if self.step_s and self.status in ("ok", None) else 0.0
