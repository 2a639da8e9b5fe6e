"""A model as a list of blocks. Sizes are in elements, and for one token where that applies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tuner.spec.models.model import Model

# FLOPs for each weight that a token meets: 2 forward, and twice that backward. For each key that
# a query meets there are two such products. Chowdhery et al. 2022, "PaLM", appendix B.
FLOPS_A_WEIGHT = 6
_MAMBA_EXPANSION = 2  # Mamba-2's, and Megatron's default


@dataclass(frozen=True)
class Block:
    """What one part of a layer holds, computes and keeps. Every field adds up over blocks."""

    split_weights: float = 0  # in matrices that mp splits, other than experts'
    expert_weights: float = 0  # of all experts; ep spreads them, and mp splits each
    whole_weights: float = 0  # on every mp rank: norms, output biases and routers
    small_weights: float = 0  # too few to count in memory: split biases and the heads' norms
    active_weights: float = 0  # the matrix weights that a token meets, without a router's
    matmul_pairs: float = 0  # that a token passes through, from the hidden size and back to it
    heads: float = 0
    head_size: float = 0
    q_size: float = 0
    kv_size: float = 0
    mlp_units: float = 0  # that a token activates
    kept_mlp_units: float = 0  # for the backward pass
    routers: float = 0
    experts: float = 0
    routed_copies: float = 0  # of a token, one for each expert that it visits

    @property
    def parameters(self) -> float:
        """All of its weights and biases."""
        return self.split_weights + self.expert_weights + self.whole_weights + self.small_weights

    def scaled(self, factor: float) -> "Block":
        """The block with `factor` times the weights in its large matrices, and their work."""
        names = ("split_weights", "expert_weights", "active_weights")
        return replace(self, **{name: factor * getattr(self, name) for name in names})


def norm(hidden: int, *, has_bias: bool) -> Block:
    """LayerNorm, or RMSNorm without the bias."""
    return Block(whole_weights=hidden * (1 + has_bias))


def attention(model: "Model") -> Block:
    """Multi-head or grouped-query attention."""
    hidden, heads, head_size = model.hidden, model.heads, model.head_width
    has_bias = model.arch != "llama"
    q_size, kv_size = heads * head_size, (model.kv_heads or heads) * head_size
    qkv_biases = (has_bias or model.qkv_bias) * (q_size + 2 * kv_size)
    width = 2 * q_size + 2 * kv_size  # queries, keys and values in; the heads' output back
    return Block(
        split_weights=hidden * width,
        whole_weights=has_bias * hidden,
        small_weights=qkv_biases + model.qk_norm * 2 * head_size,
        active_weights=hidden * width,
        matmul_pairs=1,
        heads=heads,
        head_size=head_size,
        q_size=q_size,
        kv_size=kv_size,
    )


def windowed_share(window: int, seq: int) -> float:
    """The share of the causal scores that is left when a query sees only the last `window` keys."""
    beyond = max(seq - window, 0)  # the scores outside the window form a smaller triangle
    return 1 - beyond * (beyond + 1) / (seq * (seq + 1))


def latent_attention(model: "Model") -> Block:
    """Multi-head latent attention (DeepSeek-V2, section 2.1). The queries may be uncompressed."""
    hidden, heads = model.hidden, model.heads
    q_rank, kv_rank = model.q_rank or 0, model.kv_rank or 0
    # The sizes of a head's key without position, of its rotary part and of its value.
    key, rope = model.head_width, model.rope_head_size
    value = model.value_head_size or key
    down = hidden * (q_rank + kv_rank + rope)
    up = heads * ((q_rank or hidden) * (key + rope) + kv_rank * (key + value) + value * hidden)
    size = heads * (key + rope + value) / 2  # the mean of attention's two products
    return Block(
        split_weights=up,
        whole_weights=down + q_rank + kv_rank,
        active_weights=down + up,
        matmul_pairs=1,
        heads=heads,
        head_size=key + rope,
        q_size=size,
        kv_size=size,
    )


def mamba(hidden: int, state: int) -> Block:
    """A Mamba-2 mixer's projections (Dao and Gu 2024), with `state` values over all groups."""
    inner = _MAMBA_EXPANSION * hidden
    width = 3 * inner + 2 * state  # the input, its gate, B and C in; the output back
    return Block(
        split_weights=hidden * width,
        active_weights=hidden * width,
        matmul_pairs=1,
        mlp_units=inner,
        kept_mlp_units=width,
    )


def next_token_head(hidden: int, vocab: int) -> Block:
    """What a multi-token prediction layer adds to a layer (DeepSeek-V3, section 2.2).

    That is three norms, a projection, and one more pass through the shared output layer.
    """
    active = (2 * hidden + vocab) * hidden
    return Block(split_weights=2 * hidden * hidden, whole_weights=3 * hidden, active_weights=active)


def mlp(model: "Model", ffn: int, experts: int = 1) -> Block:
    """An MLP, or a mixture of `experts` MLPs of which a token visits `top_k`."""
    hidden, top_k = model.hidden, min(model.top_k, experts)
    is_gated, has_bias = model.arch == "llama", model.arch != "llama"
    width, is_routed = ffn * (2 + is_gated), experts > 1
    return Block(
        split_weights=(not is_routed) * hidden * width,
        expert_weights=is_routed * experts * hidden * width,
        whole_weights=(has_bias + is_routed * experts) * hidden,
        small_weights=has_bias * (experts * ffn + (experts - 1) * hidden),
        active_weights=top_k * hidden * width,
        matmul_pairs=top_k,
        mlp_units=top_k * ffn,
        kept_mlp_units=top_k * width,  # each matrix's input or output
        routers=is_routed,
        experts=is_routed * experts,
        routed_copies=is_routed * top_k,
    )


@dataclass(frozen=True)
class Architecture:
    """A model as the cost models see it: runs of like layers, between an input and an output."""

    runs: Sequence[tuple[int, tuple[Block, ...]]]  # a count of layers, and the blocks of each
    hidden: int
    seq: int
    vocab: int  # for a ViT, its classes
    input_weights: int  # beside the vocabulary's: positions, or a ViT's patches
    is_tied: bool  # the output layer's weights are the embedding's
    has_dropout: bool
    has_rms_norm: bool
    ffn: int  # the widest MLP's, for buckets of gradients
    widest: float  # the longest side of any matrix in a layer
    patch_size: int = 0  # the values in one patch of a ViT's image
    is_vit: bool = False  # so attention is not causal, and only the class token is classified
    counts_samples: bool = False  # samples differ in length, and `seq` is the longest
    is_latent: bool = False  # its queries, keys and values are projected up from a low rank
    attended: float = 1  # the share of the causal scores that is computed, as a mean over layers
    is_rough: bool = False  # the blocks only resemble the model's own

    @cached_property
    def layers(self) -> int:
        """The number of layers."""
        return sum(count for count, _ in self.runs)

    @cached_property
    def layer(self) -> Block:
        """The mean layer, as the sum of its blocks."""
        rows = ([n * v for v in vars(block).values()] for n, each in self.runs for block in each)
        return Block(*(sum(column) / self.layers for column in zip(*rows, strict=True)))

    @property
    def units(self) -> int:
        """What a sample adds to a speed: its tokens, or 1 for an image or an unknown length."""
        return 1 if self.is_vit or self.counts_samples else self.seq

    @property
    def parameters(self) -> int:
        """The exact number of parameters."""
        ends = self.input_weights + self.vocab * self.hidden * (2 - (self.is_tied or self.is_vit))
        ends += self.is_vit * (2 * self.hidden + self.vocab)  # two biases and the class token
        last_norm = norm(self.hidden, has_bias=not self.has_rms_norm)
        return round(self.layers * self.layer.parameters + last_norm.parameters + ends)

    @property
    def flops(self) -> float:
        """The FLOPs of one sample, forward and backward, with no recomputation."""
        layer = self.layer
        keys = self.attended * self.seq
        met = layer.active_weights + layer.experts * self.hidden + 2 * keys * layer.q_size
        ends = self.patch_size + self.vocab / self.seq if self.is_vit else self.vocab
        return FLOPS_A_WEIGHT * self.seq * (self.layers * met + self.hidden * ends)
