"""All that a prediction depends on, but for the layout."""

from dataclasses import dataclass

from tuner.predict.arrays import Array
from tuner.spec.fields import Arch
from tuner.spec.profile import Profile


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int
    vocab: int
    seq: int
    arch: Arch
    is_tied: bool
    has_dropout: bool
    head_size: float
    experts: int = 1
    top_k: int = 1  # the experts that a token visits
    patch_size: int = 0
    positions: int = 0  # that are learned, if more than `seq`

    @property
    def is_llama(self) -> bool:
        """A gated MLP, RMSNorm and no biases."""
        return self.arch == "llama"

    @property
    def is_vit(self) -> bool:
        return self.arch == "vit"

    @property
    def is_rotary(self) -> bool:
        return self.arch in ("llama", "neox")

    @property
    def units(self) -> int:
        """What a sample adds to a speed: its tokens, or 1 for an image."""
        return 1 if self.is_vit else self.seq

    @property
    def q_size(self) -> float:
        return self.heads * self.head_size

    @property
    def kv_size(self) -> float:
        return self.kv_heads * self.head_size

    @property
    def attention_widths(self) -> tuple[float, float]:
        """Of its matrices, whose other side is `hidden`. mp splits these."""
        return self.q_size + 2 * self.kv_size, self.q_size

    @property
    def mlp_widths(self) -> tuple[float, float]:
        return self.ffn * (2 if self.is_llama else 1), self.ffn

    @property
    def mlp_weights(self) -> float:
        """Of one expert."""
        return self.hidden * sum(self.mlp_widths)

    @property
    def active_weights(self) -> float:
        """That a token meets in a layer."""
        return self.hidden * sum(self.attention_widths) + self.top_k * self.mlp_weights

    def layer_weights(self, ep: Array) -> Array:
        """That the mp ranks of a layer hold between them."""
        return self.active_weights + (self.experts / ep - self.top_k) * self.mlp_weights


@dataclass(frozen=True)
class Setting:
    shape: Shape
    precision: str
    has_flash: bool  # the attention kernel never stores its scores
    trainer: str
    profile: Profile
    gpus_per_node: int
    cap_mib: float | None = None  # on the allocator, as `--memory` sets it

    @property
    def element_bytes(self) -> int:
        return 4 if self.precision == "fp32" else 2
