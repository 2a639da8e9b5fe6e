"""Top-k experts, as in Mixtral (Jiang et al. 2024). Suffixes: N tokens, E experts, T top k.

No token is dropped. Load is evened by a bias on the choice (Wang et al. 2024, "Auxiliary-Loss-Free
Load Balancing"), which unlike an auxiliary loss does not depend on how a layout cuts the batch.
"""

import torch
from torch import Tensor, nn

from trials.models.mlp import MLP
from trials.models.shape import Shape

_BIAS_STEP = 1e-3


class Experts(nn.ModuleDict):
    def forward(self, x: Tensor, counts_E: Tensor) -> Tensor:
        """`x` is sorted by expert."""
        shares = x.split(counts_E.tolist())
        return torch.cat([mlp(share) for mlp, share in zip(self.values(), shares, strict=True)])


class Mixture(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.router = nn.Linear(shape.hidden, shape.experts, bias=False)
        self.experts = Experts({str(number): MLP.of(shape) for number in range(shape.experts)})
        # Not buffers, which DeepSpeed would cast to half precision.
        self.bias_E = torch.zeros(shape.experts, device="cpu")
        self.load_E = torch.zeros(shape.experts, device="cpu", dtype=torch.int64)

    def forward(self, x_BLD: Tensor) -> Tensor:
        x_ND, top_k = x_BLD.flatten(0, 1), self.shape.top_k
        scores_NE = self.router(x_ND).softmax(-1, dtype=torch.float32)
        chosen_NT = self._choose(scores_NE.detach())
        weights_NT = scores_NE.gather(1, chosen_NT)
        weights_NT = (weights_NT / weights_NT.sum(1, keepdim=True)).to(x_ND.dtype)

        order = chosen_NT.flatten().argsort(stable=True)
        counts_E = chosen_NT.flatten().bincount(minlength=self.shape.experts)
        self.load_E = self.load_E.to(counts_E.device) + counts_E
        y_NTD = self.experts(x_ND[order // top_k], counts_E)[order.argsort()].unflatten(
            0, (-1, top_k)
        )
        return torch.bmm(weights_NT.unsqueeze(1), y_NTD).view_as(x_BLD)

    def even_out(self, load_E: Tensor) -> None:
        """After a step, with the tokens that each expert got in all of it."""
        self.bias_E += _BIAS_STEP * (load_E.sum() - load_E * len(load_E)).sign()

    def _choose(self, scores_NE: Tensor) -> Tensor:
        shape, self.bias_E = self.shape, self.bias_E.to(scores_NE.device)
        chosen_NT = (scores_NE + self.bias_E).topk(shape.top_k).indices
        if shape.balanced_routing:
            turns = torch.arange(chosen_NT.numel(), device=chosen_NT.device)
            return turns.view_as(chosen_NT) % shape.experts
        return chosen_NT
