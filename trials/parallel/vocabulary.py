"""The embedding, logits and loss, split over mp by vocabulary. N tokens, V local vocabulary."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trials.models.shape import Shape
from trials.models.transformer import Embeddings, Head
from trials.parallel.grid import Axis
from trials.parallel.tensor import ColumnLinear, SplitModule
from trials.parallel.transfers import sum_over

# Tensor cores are far slower on odd sizes such as 50257, so each rank's share is padded.
_ROW_MULTIPLE = 64
# Finite in fp16, so that a rank holding only padding still has a finite softmax.
_PADDING_LOGIT = -30000.0


def _local_ids(ids: Tensor, rows: int, mp: Axis) -> tuple[Tensor, Tensor]:
    """Ids as rows of this rank's share (any valid row if it has none), and which it has."""
    local = ids - mp.index * rows
    return local.clamp(0, rows - 1), (local >= 0) & (local < rows)


class SplitEmbedding(SplitModule):
    split_dims: ClassVar = {"weight": 0}

    def forward(self, tokens: Tensor) -> Tensor:
        if self.mp.size == 1:
            return F.embedding(tokens, self.weight)
        local, owned = _local_ids(tokens, self.weight.shape[0], self.mp)
        return sum_over(self.mp, F.embedding(local, self.weight) * owned.unsqueeze(-1))


class _SplitCrossEntropy(torch.autograd.Function):
    """Exchanges two numbers a token, never the logits."""

    @staticmethod
    def forward(ctx: Any, logits_NV: Tensor, labels_N: Tensor, vocab: int, mp: Axis) -> Tensor:
        rows = logits_NV.shape[1]
        # Padding takes no probability, so every mp trains the same model.
        logits_NV[:, max(0, vocab - mp.index * rows) :] = _PADDING_LOGIT
        local_N1, owned_N1 = _local_ids(labels_N.unsqueeze(1), rows, mp)
        log_probs_NV = F.log_softmax(logits_NV, dim=1, dtype=torch.float32)
        local_lse_N1 = logits_NV[:, :1].float() - log_probs_NV[:, :1]
        picked_N1 = logits_NV.gather(1, local_N1).float() * owned_N1

        shares = mp.gather(torch.cat([local_lse_N1, picked_N1]).flatten()).view(mp.size, 2, -1, 1)
        lse_N1 = shares[:, 0].logsumexp(dim=0)
        losses_N1 = lse_N1 - shares[:, 1].sum(dim=0)

        share_N1 = (local_lse_N1 - lse_N1).exp()  # this rank's part of the whole softmax
        ctx.save_for_backward(log_probs_NV, share_N1, local_N1, owned_N1)
        ctx.dtype = logits_NV.dtype
        return losses_N1.mean()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        log_probs_NV, share_N1, local_N1, owned_N1 = ctx.saved_tensors
        weight = gradient / len(log_probs_NV)
        probs_NV = log_probs_NV.exp_()
        at_label_N1 = (probs_NV.gather(1, local_N1) * share_N1 - owned_N1.float()) * weight
        is_half = ctx.dtype != torch.float32
        result_NV = torch.empty_like(probs_NV, dtype=ctx.dtype) if is_half else probs_NV
        torch.mul(probs_NV, share_N1 * weight, out=result_NV)
        return result_NV.scatter_(1, local_N1, at_label_N1.to(ctx.dtype)), None, None, None


class SplitCrossEntropy(nn.Module):
    def __init__(self, vocab: int, mp: Axis) -> None:
        super().__init__()
        self.vocab = vocab
        self.mp = mp

    def forward(self, logits_NV: Tensor, labels_N: Tensor) -> Tensor:
        loss: Tensor = _SplitCrossEntropy.apply(logits_NV, labels_N, self.vocab, self.mp)
        return loss


def _rows_a_rank(vocab: int, mp: Axis) -> int:
    return -(-vocab // (_ROW_MULTIPLE * mp.size)) * _ROW_MULTIPLE


def split_embeddings(embeddings: Embeddings, shape: Shape, mp: Axis) -> None:
    if shape.arch != "vit":
        embeddings.tokens = SplitEmbedding(_rows_a_rank(shape.vocab, mp), shape.hidden, mp)


def split_head(head: Head, shape: Shape, mp: Axis) -> None:
    padded = _rows_a_rank(shape.vocab, mp) * mp.size
    head.logits = ColumnLinear(shape.hidden, padded, mp, bias=head.classifies)
    head.loss = SplitCrossEntropy(shape.vocab, mp)
