"""The trainer's settings, and the rules that they must meet."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from trials.models.gpt import GPTShape

DeviceKind = Literal["cuda", "cpu"]
Precision = Literal["fp32", "bf16", "fp16"]
Recompute = Literal["none", "selective", "full"]


class ConfigError(Exception):
    """The settings cannot run. The message says which, and why."""


@dataclass(frozen=True)
class Layout:
    dp: int
    mp: int
    pp: int
    mbs: int
    gbs: int
    interleave: int
    scatter_gather: bool
    zero: int
    recompute: Recompute
    recompute_layers: int
    partition_activations: bool

    @property
    def micro_batches(self) -> int:
        return self.gbs // (self.dp * self.mbs)


@dataclass(frozen=True)
class AdamW:
    lr: float
    weight_decay: float
    adam_eps: float


@dataclass(frozen=True)
class Config:
    shape: GPTShape
    layout: Layout
    adamw: AdamW
    device: DeviceKind
    precision: Precision | None  # None follows the device
    deepspeed_json: dict[str, Any]
    steps: int
    warmup_steps: int
    short_steps: tuple[int, ...]  # counts of micro-batches that steps take in turn, for timing
    memory_mib: float | None
    timeout_s: float
    local_store: Path | None
    seed: int


def check_layout(shape: GPTShape, layout: Layout, world_size: int) -> None:
    dp, mp, pp, interleave = layout.dp, layout.mp, layout.pp, layout.interleave
    rules = (
        (dp * mp * pp == world_size, f"dp {dp} x mp {mp} x pp {pp} is not {world_size} ranks"),
        (
            layout.gbs % (dp * layout.mbs) == 0,
            f"gbs {layout.gbs} is not a multiple of dp {dp} x mbs {layout.mbs}",
        ),
        (
            shape.hidden % shape.heads == 0,
            f"hidden {shape.hidden} is not a multiple of {shape.heads} heads",
        ),
        (
            shape.heads % mp == 0 and shape.ffn % mp == 0,
            f"mp {mp} must divide {shape.heads} heads and ffn {shape.ffn}",
        ),
        (
            pp * interleave <= shape.layers,
            f"pp {pp} x interleave {interleave} is more than {shape.layers} layers",
        ),
        (
            interleave == 1 or (pp > 1 and layout.micro_batches % pp == 0),
            f"interleave {interleave} needs pp above 1 that divides the micro-batches; "
            f"got pp {pp} and {layout.micro_batches} micro-batches",
        ),
        (layout.zero < 3 or pp == 1, f"zero 3 needs pp 1, not pp {pp}"),
    )
    for holds, problem in rules:
        if not holds:
            raise ConfigError(f"invalid layout: {problem}")
