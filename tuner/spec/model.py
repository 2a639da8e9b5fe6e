"""The model's shape, and what follows from it."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from tuner.spec.blocks import Architecture, attention, mlp, norm
from tuner.spec.fields import Arch, Count, Frozen, lower

MOST_LAYERS = 10_000
CHANNELS = 3
GPT2_VOCAB = 50257


class Model(Frozen):
    """A spec's `model`."""

    arch: Annotated[Arch, BeforeValidator(lower)] = "gpt"
    layers: Annotated[int, Field(ge=1, le=MOST_LAYERS)]
    hidden: Count
    heads: Count
    kv_heads: Count | None = None
    head_size: Count | None = None
    ffn: Count | None = None  # of one expert
    vocab: Count  # for a ViT, its classes
    seq: Count
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    tied_embeddings: bool | None = None  # None follows `arch`
    experts: Count = 1
    top_k: Count = 2
    positions: Count | None = None  # that a GPT learns, if more than `seq`
    qkv_bias: bool = False  # in a Llama, which has no other
    qk_norm: bool = False
    rope_theta: Annotated[float, Field(gt=0)] = 10_000
    rotary_share: Annotated[float, Field(gt=0, le=1)] = 1  # of a head
    norm_eps: Annotated[float, Field(gt=0)] = 1e-5
    image: Count | None = None  # its side, in pixels
    patch: Count | None = None

    @property
    def ffn_size(self) -> int:
        """The width of the MLP, or of one expert."""
        return self.ffn or 4 * self.hidden

    @property
    def is_tied(self) -> bool:
        """True if the output layer's weights are the embedding's."""
        return self.arch == "gpt" if self.tied_embeddings is None else self.tied_embeddings

    @property
    def parameters(self) -> int:
        """The exact number of parameters."""
        return self.architecture.parameters

    @property
    def architecture(self) -> Architecture:
        """The model as a list of blocks."""
        hidden, is_llama, ffn = self.hidden, self.arch == "llama", self.ffn_size
        kv_heads, head_size = self.kv_heads or self.heads, self.head_size or hidden / self.heads
        qkv_width, top_k = (self.heads + 2 * kv_heads) * head_size, min(self.top_k, self.experts)
        extras = self.qk_norm * 2 * head_size + (is_llama and self.qkv_bias) * qkv_width
        has_bias, patch_size = not is_llama, CHANNELS * (self.patch or 0) ** 2
        layer = (
            norm(hidden, has_bias=has_bias),
            attention(hidden, self.heads, kv_heads, head_size, has_bias=has_bias, extras=extras),
            norm(hidden, has_bias=has_bias),
            mlp(
                hidden, ffn, is_gated=is_llama, has_bias=has_bias, experts=self.experts, top_k=top_k
            ),
        )
        positions = 0 if self.arch in ("llama", "neox") else max(self.positions or 0, self.seq)
        return Architecture(
            runs=((self.layers, layer),),
            hidden=hidden,
            seq=self.seq,
            vocab=self.vocab,
            input_weights=(patch_size + positions) * hidden,
            is_tied=self.is_tied,
            has_dropout=self.dropout > 0,
            has_rms_norm=is_llama,
            ffn=ffn,
            widest=max(ffn * (1 + is_llama), qkv_width),
            patch_size=patch_size,
            is_vit=self.arch == "vit",
        )

    @model_validator(mode="before")
    @classmethod
    def _derive_vit_seq(cls, content: Any) -> Any:
        if not isinstance(content, dict) or lower(content.get("arch")) != "vit":
            return content
        try:
            side, rest = divmod(int(content["image"]), int(content["patch"]))
        except (KeyError, TypeError, ValueError, ZeroDivisionError):
            raise ValueError("a vit needs image and patch, each a side in pixels") from None
        if rest:
            raise ValueError(f"image {content['image']} must be a multiple of its patch")
        return content | {"seq": side * side + 1}

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.head_size is None and self.hidden % self.heads:
            raise ValueError(f"hidden {self.hidden} must be a multiple of heads {self.heads}")
        if self.heads % (self.kv_heads or 1):
            raise ValueError(f"heads {self.heads} must be a multiple of kv_heads {self.kv_heads}")
        if 1 < self.experts < self.top_k:
            raise ValueError(f"top_k {self.top_k} must be at most experts {self.experts}")
        if self.arch == "vit" and self.is_tied:
            raise ValueError("a vit has no embeddings to tie; remove tied_embeddings")
        return self
