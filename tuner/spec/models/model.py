"""The model's shape, and what follows from it."""

from collections import Counter
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from tuner.spec.fields import Arch, Count, Frozen, lower
from tuner.spec.models import blocks
from tuner.spec.models.blocks import Architecture, Block

MOST_LAYERS = 10_000
CHANNELS = 3
GPT2_VOCAB = 50257
MOST_SCALE = 100  # of `weight_scale`, up or down
# Keys that only the cost models know. The built-in trainer and a preset's flags have none of them.
COST_ONLY = (
    "rough",
    "variant",
    "kv_rank",
    "shared_ffn",
    "dense_layers",
    "mtp_layers",
    "pattern",
    "window",
    "window_layers",
    "extra_weights",
    "weight_scale",
)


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
    kv_rank: Count | None = None  # turns on latent attention, with the next three
    q_rank: Count | None = None
    rope_head_size: Count = 64
    value_head_size: Count | None = None
    shared_ffn: Count | None = None  # of the experts that every token visits
    dense_layers: Count | None = None  # that have an MLP in place of experts
    dense_ffn: Count | None = None
    mtp_layers: Count | None = None  # for multi-token prediction, beside `layers`
    # A hybrid's layers: M is Mamba, * attention, - an MLP and E experts.
    pattern: Annotated[str | None, Field(pattern=r"^[M*E-]+$")] = None
    mamba_state: Count = 1024  # over all groups
    window: Count | None = None  # the most keys that a query sees
    window_layers: Count | None = None  # that have the window; None is all
    # In each layer with attention: norms, biases and sinks that the keys above do not give.
    extra_weights: Annotated[int | None, Field(ge=1, le=2**32)] = None
    # The family, if it computes something that `arch` does not, such as another activation.
    variant: Annotated[str | None, Field(pattern=r"^[\w.-]{1,64}$")] = None
    rough: bool = False  # the keys only resemble the model
    # Multiplies the layers' matrices, to give a rough model its true number of parameters.
    weight_scale: Annotated[float | None, Field(ge=1 / MOST_SCALE, le=MOST_SCALE)] = None

    @property
    def ffn_size(self) -> int:
        """The width of the MLP, or of one expert."""
        return self.ffn or 4 * self.hidden

    @property
    def head_width(self) -> float:
        """The size of a head. A table's row may give sizes that do not divide."""
        return self.head_size or self.hidden / self.heads

    @property
    def is_tied(self) -> bool:
        """True if the output layer's weights are the embedding's."""
        return self.arch == "gpt" if self.tied_embeddings is None else self.tied_embeddings

    @property
    def parameters(self) -> int:
        """The number of parameters, which is exact unless the model is rough."""
        return self.architecture.parameters

    @property
    def architecture(self) -> Architecture:
        """The model as a list of blocks."""
        hidden, is_llama, ffn = self.hidden, self.arch == "llama", self.ffn_size
        patch_size = CHANNELS * (self.patch or 0) ** 2
        positions = 0 if self.arch in ("llama", "neox") else max(self.positions or 0, self.seq)
        qkv_width = (self.heads + 2 * (self.kv_heads or self.heads)) * self.head_width
        runs = self._runs()
        if scale := self.weight_scale:
            runs = tuple((n, tuple(block.scaled(scale) for block in each)) for n, each in runs)
        return Architecture(
            runs=runs,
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
            is_latent=self.kv_rank is not None,
            attended=self._attended,
            is_rough=self.rough,
        )

    @property
    def _attention_layers(self) -> int:
        return self.pattern.count("*") if self.pattern else self.layers

    @property
    def _attended(self) -> float:
        if not (self.window and (layers := self._attention_layers)):
            return 1
        skipped = 1 - blocks.windowed_share(self.window, self.seq)
        return 1 - skipped * (self.window_layers or layers) / layers

    def _runs(self) -> tuple[tuple[int, tuple[Block, ...]], ...]:
        """Each kind of layer, with its count. The last layer carries those of `mtp_layers`."""
        norm = blocks.norm(self.hidden, has_bias=self.arch != "llama")
        mixing = blocks.latent_attention(self) if self.kv_rank else blocks.attention(self)
        attention: tuple[Block, ...] = (norm, mixing)
        sparse: tuple[Block, ...] = (norm, blocks.mlp(self, self.ffn_size, self.experts))
        if self.shared_ffn:
            sparse += (blocks.mlp(self, self.shared_ffn),)
        if self.extra_weights:
            attention += (Block(small_weights=self.extra_weights),)
        dense = (norm, blocks.mlp(self, self.dense_ffn or self.ffn_size))
        if self.pattern:
            mixer = (norm, blocks.mamba(self.hidden, self.mamba_state))
            kinds = {"M": mixer, "*": attention, "-": dense, "E": sparse}
            return tuple((count, kinds[symbol]) for symbol, count in Counter(self.pattern).items())
        layer, dense_layers = (*attention, *sparse), self.dense_layers or 0
        runs = [(dense_layers, (*attention, *dense)), (self.layers - dense_layers, layer)]
        if self.mtp_layers:
            extra = (*layer, blocks.next_token_head(self.hidden, self.vocab)) * self.mtp_layers
            runs[1:] = [(runs[1][0] - 1, layer), (1, (*layer, *extra))]
        return tuple(run for run in runs if run[0])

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
        if (self.dense_layers or 0) >= self.layers:
            raise ValueError(f"dense_layers must be fewer than the {self.layers} layers")
        if self.pattern and len(self.pattern) != self.layers:
            raise ValueError(f"pattern must have one symbol for each of the {self.layers} layers")
        if self.window_layers and not self.window:
            raise ValueError("window_layers needs a window; set it, or remove window_layers")
        if (self.window_layers or 0) > (most := self._attention_layers):
            raise ValueError(f"window_layers must be at most the {most} layers with attention")
        if self.arch == "vit" and self.window:
            raise ValueError("a vit attends to every patch; remove window")
        if self.arch == "vit" and self.is_tied:
            raise ValueError("a vit has no embeddings to tie; remove tied_embeddings")
        return self
