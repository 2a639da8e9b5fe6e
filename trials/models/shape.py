"""One description for every model.

gpt    GPT-2 (Radford et al. 2019): learned positions
neox   GPT-NeoX (Black et al. 2022): rotary positions, attention beside the MLP
llama  Llama (Touvron et al. 2023): rotary positions, RMSNorm, a gated MLP, no biases
vit    ViT (Dosovitskiy et al. 2021): patches, no causal mask, a class token
"""

from dataclasses import dataclass
from typing import Literal

Arch = Literal["gpt", "neox", "llama", "vit"]
CHANNELS = 3


@dataclass(frozen=True)
class Shape:
    arch: Arch
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    ffn: int
    vocab: int  # for a ViT, its classes
    seq: int
    dropout: float
    tied_embeddings: bool
    experts: int
    top_k: int
    balanced_routing: bool  # for timing only: every expert gets the same number of tokens
    positions: int
    qkv_bias: bool
    qk_norm: bool
    rope_theta: float
    rotary_share: float
    norm_eps: float
    patch: int

    @property
    def has_biases(self) -> bool:
        return self.arch != "llama"

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size

    @property
    def up_width(self) -> int:
        return self.ffn * (2 if self.arch == "llama" else 1)

    @property
    def patch_size(self) -> int:
        return CHANNELS * self.patch**2
