"""GPT-2 (Radford et al. 2019). Suffixes: B batch, L length, D hidden, H heads, K head size."""

from dataclasses import dataclass

from torch import Tensor, arange, nn
from torch.nn import functional as F

from trials.models.randomness import SeededDropout, reseed


@dataclass(frozen=True)
class GPTShape:
    layers: int
    hidden: int
    heads: int
    ffn: int
    vocab: int
    seq: int
    dropout: float


class AttentionCore(nn.Module):
    def __init__(self, dropout: float, place: str) -> None:
        super().__init__()
        self.dropout = dropout
        self.place = place

    def forward(self, q_BHLK: Tensor, k_BHLK: Tensor, v_BHLK: Tensor, seed: int) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        if dropout:
            reseed(q_BHLK.device, seed, self.place)
        return F.scaled_dot_product_attention(
            q_BHLK, k_BHLK, v_BHLK, dropout_p=dropout, is_causal=True
        )


class Attention(nn.Module):
    def __init__(self, shape: GPTShape, layer: int) -> None:
        super().__init__()
        self.head_size = shape.hidden // shape.heads
        # Rows are grouped by head, so a run of rows holds whole heads.
        self.qkv: nn.Module = nn.Linear(shape.hidden, 3 * shape.hidden)
        self.core: nn.Module = AttentionCore(shape.dropout, f"scores {layer}")
        self.out: nn.Module = nn.Linear(shape.hidden, shape.hidden)

    def forward(self, x_BLD: Tensor, seed: int) -> Tensor:
        qkv_BLH3K = self.qkv(x_BLD).unflatten(-1, (-1, 3, self.head_size))
        q_BHLK, k_BHLK, v_BHLK = (part.transpose(1, 2) for part in qkv_BLH3K.unbind(3))
        y_BHLK = self.core(q_BHLK, k_BHLK, v_BHLK, seed)
        y_BLD: Tensor = self.out(y_BHLK.transpose(1, 2).flatten(2))
        return y_BLD


class MLP(nn.Module):
    def __init__(self, up: nn.Module, out: nn.Module) -> None:
        super().__init__()
        self.up = up
        self.activation = nn.GELU(approximate="tanh")
        self.out = out

    def forward(self, x_BLD: Tensor) -> Tensor:
        y_BLD: Tensor = self.out(self.activation(self.up(x_BLD)))
        return y_BLD


class Block(nn.Module):
    def __init__(self, shape: GPTShape, layer: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(shape.hidden)
        self.attention = Attention(shape, layer)
        self.attention_dropout = SeededDropout(shape.dropout, f"attention {layer}")
        self.mlp_norm = nn.LayerNorm(shape.hidden)
        self.mlp = MLP(nn.Linear(shape.hidden, shape.ffn), nn.Linear(shape.ffn, shape.hidden))
        self.mlp_dropout = SeededDropout(shape.dropout, f"mlp {layer}")

    def forward(self, x_BLD: Tensor, seed: int) -> Tensor:
        attended_BLD = self.attention(self.attention_norm(x_BLD), seed)
        x_BLD = x_BLD + self.attention_dropout(attended_BLD, seed)
        y_BLD: Tensor = x_BLD + self.mlp_dropout(self.mlp(self.mlp_norm(x_BLD)), seed)
        return y_BLD


class Embeddings(nn.Module):
    def __init__(self, shape: GPTShape) -> None:
        super().__init__()
        self.tokens: nn.Module = nn.Embedding(shape.vocab, shape.hidden)
        self.positions = nn.Embedding(shape.seq, shape.hidden)
        self.dropout = SeededDropout(shape.dropout, "embeddings")

    def forward(self, tokens_BL: Tensor, seed: int) -> Tensor:
        positions_L = arange(tokens_BL.shape[1], device=tokens_BL.device)
        x_BLD: Tensor = self.dropout(self.tokens(tokens_BL) + self.positions(positions_L), seed)
        return x_BLD


class Head(nn.Module):
    def __init__(self, shape: GPTShape) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(shape.hidden)
        self.logits: nn.Module = nn.Linear(shape.hidden, shape.vocab, bias=False)
        self.loss: nn.Module = CrossEntropy()

    def forward(self, x_BLD: Tensor, labels_BL: Tensor) -> Tensor:
        loss: Tensor = self.loss(self.logits(self.norm(x_BLD).flatten(0, 1)), labels_BL.flatten())
        return loss


class CrossEntropy(nn.Module):
    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits.float(), labels)


class GPT(nn.Module):
    def __init__(self, shape: GPTShape) -> None:
        super().__init__()
        self.embeddings = Embeddings(shape)
        self.blocks = nn.ModuleList(Block(shape, layer) for layer in range(shape.layers))
        self.head = Head(shape)
        self.head.logits.weight = self.embeddings.tokens.weight

    def forward(self, tokens_BL: Tensor, labels_BL: Tensor, seed: int) -> Tensor:
        x_BLD = self.embeddings(tokens_BL, seed)
        for block in self.blocks:
            x_BLD = block(x_BLD, seed)
        loss: Tensor = self.head(x_BLD, labels_BL)
        return loss
