"""The trainer's settings, and the rules that they must meet."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from trials.models.shape import Shape

DeviceKind = Literal["cuda", "cpu"]
Precision = Literal["fp32", "bf16", "fp16"]
Recompute = Literal["none", "selective", "full"]
Decay = Literal["none", "cosine", "linear"]


class ConfigError(Exception):
    """The settings cannot run. The message says which, and why."""


@dataclass(frozen=True)
class Layout:
    dp: int
    mp: int
    pp: int
    cp: int
    ep: int
    mbs: int
    gbs: int
    interleave: int
    scatter_gather: bool
    zero: int
    recompute: Recompute
    recompute_layers: int
    partition_activations: bool
    sequence_parallel: bool
    recompute_block: int  # the first layers of each chunk that are recomputed; 0 is all
    compile: bool

    @property
    def micro_batches(self) -> int:
        return self.gbs // (self.dp * self.mbs)


@dataclass(frozen=True)
class AdamW:
    lr: float
    weight_decay: float
    adam_eps: float
    min_lr: float
    lr_warmup: int
    lr_decay: Decay
    lr_decay_steps: int

    def lr_at(self, step: int) -> float:
        """Steps count from 1."""
        if step <= self.lr_warmup:
            return self.lr * step / self.lr_warmup
        done = min(1, (step - self.lr_warmup) / max(1, self.lr_decay_steps - self.lr_warmup))
        left = {"none": 1, "cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done}
        return self.min_lr + (self.lr - self.min_lr) * left[self.lr_decay]


@dataclass(frozen=True)
class Saving:
    folder: Path | None
    every: int
    keep: int
    rehearses: bool


@dataclass(frozen=True)
class Config:
    shape: Shape
    layout: Layout
    adamw: AdamW
    clip: float | None  # None follows the DeepSpeed JSON
    data: tuple[Path, ...]
    data_type: str | None
    saving: Saving
    device: DeviceKind
    precision: Precision | None  # None follows the device
    deepspeed_json: dict[str, Any]
    steps: int
    warmup_steps: int
    short_steps: tuple[int, ...]  # counts of micro-batches that steps take in turn, for timing
    memory_mib: float | None
    timeout_s: float
    local_store: Path | None
    is_rehearsal: bool  # no other rank exists
    seed: int


def check_layout(shape: Shape, layout: Layout, world_size: int) -> None:
    dp, mp, pp, cp, ep = layout.dp, layout.mp, layout.pp, layout.cp, layout.ep
    interleave, by_sequence = layout.interleave, layout.sequence_parallel and mp > 1
    sizes = f"dp {dp} x mp {mp} x pp {pp}" + f" x cp {cp}" * (cp > 1)
    rules = (
        (dp * mp * pp * cp == world_size, f"{sizes} is not {world_size} ranks"),
        (
            layout.gbs % (dp * layout.mbs) == 0,
            f"gbs {layout.gbs} is not a multiple of dp {dp} x mbs {layout.mbs}",
        ),
        (
            shape.kv_heads % mp == 0 and shape.ffn % mp == 0,
            f"mp {mp} must divide {shape.kv_heads} KV heads and ffn {shape.ffn}",
        ),
        (shape.heads % (mp * cp) == 0, f"mp {mp} x cp {cp} must divide {shape.heads} heads"),
        (cp == 1 or shape.arch != "vit", "a ViT has no context parallelism"),
        (
            shape.seq % (cp * (mp if by_sequence else 1)) == 0,
            f"a sequence of {shape.seq} cannot be split over mp {mp} and cp {cp}",
        ),
        (
            not (by_sequence and layout.scatter_gather and pp > 1)
            and not (by_sequence and layout.partition_activations and layout.recompute == "full"),
            "sequence parallelism has split what scatter-gather and partitioning would",
        ),
        (
            shape.experts % ep == 0 and dp * cp % ep == 0,
            f"ep {ep} must divide {shape.experts} experts and dp {dp} x cp {cp}",
        ),
        (layout.zero < 3 or ep == 1, f"zero 3 needs ep 1, not ep {ep}"),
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
        (
            not layout.recompute_block or layout.recompute == "full",
            f"--recompute-block needs --recompute full, not {layout.recompute}",
        ),
        (
            not layout.recompute_block or layout.recompute_layers == 1,
            f"--recompute-block needs --recompute-layers 1, not {layout.recompute_layers}",
        ),
        (
            not (layout.compile and shape.dropout),
            "--compile needs --dropout 0: a compiled layer cannot seed each of its masks",
        ),
        (
            not (layout.compile and shape.experts > 1),
            "--compile needs --experts 1: an expert's share of the tokens has no fixed shape",
        ),
    )
    for holds, problem in rules:
        if not holds:
            raise ConfigError(f"invalid layout: {problem}")


def check_shape(shape: Shape) -> None:
    rules = (
        (shape.heads % shape.kv_heads == 0, f"--kv-heads must divide {shape.heads} heads"),
        (shape.experts == 1 or shape.arch == "llama", "--experts needs --arch llama"),
        (shape.top_k <= shape.experts or shape.experts == 1, "--top-k is more than --experts"),
        (not (shape.arch == "vit" and shape.tied_embeddings), "a ViT has no embeddings to tie"),
    )
    for holds, problem in rules:
        if not holds:
            raise ConfigError(problem)
