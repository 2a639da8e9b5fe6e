"""The model's shape, and what follows from it."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from tuner.spec.fields import Arch, Count, Frozen, lower

MOST_LAYERS = 10_000
CHANNELS = 3


class Model(Frozen):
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
        return self.ffn or 4 * self.hidden

    @property
    def head_width(self) -> int:
        return self.head_size or self.hidden // self.heads

    @property
    def is_tied(self) -> bool:
        return self.arch == "gpt" if self.tied_embeddings is None else self.tied_embeddings

    @property
    def active_experts(self) -> int:
        return min(self.top_k, self.experts)

    @property
    def parameters(self) -> int:
        hidden, is_llama = self.hidden, self.arch == "llama"
        norm = hidden * (1 if is_llama else 2)
        attention = self._attention_weights + self.qk_norm * 2 * self.head_width
        attention += self._qkv_width * (self.qkv_bias or not is_llama) + hidden * (not is_llama)
        mlp = self._mlp_weights + (not is_llama) * (self.ffn_size + hidden)
        layer = 2 * norm + attention + self.experts * mlp + self._router_weights
        ends = self.vocab * hidden * (1 if self.is_tied else 2)
        if self.arch == "gpt":
            ends += max(self.positions or 0, self.seq) * hidden
        elif self.arch == "vit":  # patches with a bias, the class token, positions, a classifier
            ends = (self.patch_size + 2 + self.seq) * hidden + self.vocab * (hidden + 1)
        return self.layers * layer + ends + norm

    @property
    def flops(self) -> float:
        """For one sample, forward and backward, with no recomputation: Chowdhery et al. 2022,
        "PaLM", appendix B."""
        weights = self._attention_weights + self.active_experts * self._mlp_weights
        layer = 6 * (weights + self._router_weights) + 12 * self.seq * self.heads * self.head_width
        outer = self.patch_size + self.vocab / self.seq if self.arch == "vit" else self.vocab
        return self.seq * (self.layers * layer + 6 * self.hidden * outer)

    @property
    def patch_size(self) -> int:
        return CHANNELS * (self.patch or 0) ** 2

    @property
    def _qkv_width(self) -> int:
        return (self.heads + 2 * (self.kv_heads or self.heads)) * self.head_width

    @property
    def _attention_weights(self) -> int:
        return self.hidden * (self._qkv_width + self.heads * self.head_width)

    @property
    def _mlp_weights(self) -> int:
        return self.hidden * self.ffn_size * (3 if self.arch == "llama" else 2)

    @property
    def _router_weights(self) -> int:
        return self.experts * self.hidden if self.experts > 1 else 0

    @model_validator(mode="before")
    @classmethod
    def _an_images_patches(cls, content: Any) -> Any:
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
    def _parts_agree(self) -> Self:
        if self.head_size is None and self.hidden % self.heads:
            raise ValueError(f"hidden {self.hidden} must be a multiple of heads {self.heads}")
        if self.heads % (self.kv_heads or 1):
            raise ValueError(f"heads {self.heads} must be a multiple of kv_heads {self.kv_heads}")
        if 1 < self.experts < self.top_k:
            raise ValueError(f"top_k {self.top_k} must be at most experts {self.experts}")
        if self.arch == "vit" and self.is_tied:
            raise ValueError("a vit has no embeddings to tie; remove tied_embeddings")
        return self
