"""All that a prediction depends on, but for the layout."""

from dataclasses import dataclass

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
    is_llama: bool  # a gated MLP, rotary positions and no biases
    is_tied: bool
    has_dropout: bool

    @property
    def kv_size(self) -> float:
        return self.hidden * self.kv_heads / self.heads

    @property
    def matrices(self) -> tuple[tuple[int, float], ...]:
        """A layer's weights, each as the side that mp leaves whole and the side that it splits."""
        hidden, up = self.hidden, self.ffn * (2 if self.is_llama else 1)
        qkv = hidden + 2 * self.kv_size
        return (hidden, qkv), (hidden, hidden), (hidden, up), (hidden, self.ffn)

    @property
    def layer_weights(self) -> float:
        return sum(whole * split for whole, split in self.matrices)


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
