"""The whole model. Suffixes: B batch, L length, D hidden, P a patch's pixels."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trials.models.attention import Attention
from trials.models.experts import Mixture
from trials.models.mlp import MLP
from trials.models.randomness import SeededDropout
from trials.models.shape import Shape


def _norm(shape: Shape) -> nn.Module:
    return (nn.RMSNorm if shape.arch == "llama" else nn.LayerNorm)(shape.hidden, shape.norm_eps)


class Block(nn.Module):
    def __init__(self, shape: Shape, layer: int) -> None:
        super().__init__()
        self.is_side_by_side = shape.arch == "neox"
        self.attention_norm = _norm(shape)
        self.attention = Attention(shape, layer)
        self.attention_dropout = SeededDropout(shape.dropout, f"attention {layer}")
        self.mlp_norm = _norm(shape)
        self.mlp: nn.Module = Mixture(shape) if shape.experts > 1 else MLP.of(shape)
        self.mlp_dropout = SeededDropout(shape.dropout, f"mlp {layer}")

    def forward(self, x_BLD: Tensor, seed: int) -> Tensor:
        y_BLD = x_BLD + self.attention_dropout(
            self.attention(self.attention_norm(x_BLD), seed), seed
        )
        normed_BLD = self.mlp_norm(x_BLD if self.is_side_by_side else y_BLD)
        z_BLD: Tensor = y_BLD + self.mlp_dropout(self.mlp(normed_BLD), seed)
        return z_BLD


class Patches(nn.Module):
    """An image's patches, after a class token."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.side = shape.patch
        self.project = nn.Linear(shape.patch_size, shape.hidden)
        self.first = nn.Embedding(1, shape.hidden)

    def forward(self, images: Tensor) -> Tensor:
        tiles = images.unfold(2, self.side, self.side).unfold(3, self.side, self.side)
        patches_BLP = tiles.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)
        first_B1D = self.first(torch.zeros(len(images), 1, dtype=torch.long, device=images.device))
        return torch.cat([first_B1D, self.project(patches_BLP.to(first_B1D.dtype))], dim=1)


class Embeddings(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        is_vit = shape.arch == "vit"
        self.tokens: nn.Module = (
            Patches(shape) if is_vit else nn.Embedding(shape.vocab, shape.hidden)
        )
        is_learned = is_vit or shape.arch == "gpt"
        self.positions = nn.Embedding(shape.positions, shape.hidden) if is_learned else None
        self.first_position = 0
        self.dropout = SeededDropout(shape.dropout, "embeddings")

    def forward(self, inputs: Tensor, seed: int) -> Tensor:
        x_BLD = self.tokens(inputs)
        if self.positions:
            positions_L = self.first_position + torch.arange(x_BLD.shape[1], device=x_BLD.device)
            x_BLD = x_BLD + self.positions(positions_L)
        y_BLD: Tensor = self.dropout(x_BLD, seed)
        return y_BLD


class Head(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.classifies = shape.arch == "vit"
        self.norm = _norm(shape)
        self.logits: nn.Module = nn.Linear(shape.hidden, shape.vocab, bias=self.classifies)
        self.loss: nn.Module = CrossEntropy()

    def forward(self, x_BLD: Tensor, labels: Tensor) -> Tensor:
        x_BLD = x_BLD[:, :1] if self.classifies else x_BLD
        loss: Tensor = self.loss(self.logits(self.norm(x_BLD).flatten(0, 1)), labels.flatten())
        return loss


class CrossEntropy(nn.Module):
    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits.float(), labels)


class Transformer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embeddings = Embeddings(shape)
        self.blocks = nn.ModuleList(Block(shape, layer) for layer in range(shape.layers))
        self.head = Head(shape)
        if shape.tied_embeddings:
            self.head.logits.weight = self.embeddings.tokens.weight

    def forward(self, inputs: Tensor, labels: Tensor, seed: int) -> Tensor:
        x_BLD = self.embeddings(inputs, seed)
        for block in self.blocks:
            x_BLD = block(x_BLD, seed)
        loss: Tensor = self.head(x_BLD, labels)
        return loss
