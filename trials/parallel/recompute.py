"""Activation recomputation. Dropout is seeded by its caller, so no generator state is kept."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from trials.models.experts import Mixture
from trials.models.mlp import MLP
from trials.models.transformer import Block
from trials.parallel.grid import Axis


def recompute_fully(layers: Callable[[Tensor], Tensor], x: Tensor, over: Axis | None) -> Tensor:
    """Keep only the input of `layers`; with `over`, only this rank's slice of it."""
    # Reentrant, because it saves nothing but `x` and lets ZeRO 3 gather the weights again.
    with _partitioned(over, x.shape) if over else nullcontext():
        y: Tensor = checkpoint(layers, x, use_reentrant=True, preserve_rng_state=False)
    return y


def _partitioned(mp: Axis, shape: torch.Size) -> saved_tensors_hooks:
    return saved_tensors_hooks(mp.slice, lambda share: mp.gather(share).view(shape))


def recompute_selectively(block: Block) -> None:
    """Recompute the attention core (Korthikanti et al. 2022) and the MLP's activation.

    A fused attention kernel stores no scores, and there the activation is the whole saving.
    """
    block.attention.core = _RecomputedCore(block.attention.core)
    if isinstance(block.mlp, Mixture):
        experts = block.mlp.experts
        experts.update(
            {name: _RecomputedActivationMLP(*mlp.children()) for name, mlp in experts.items()}
        )
    else:
        block.mlp = _RecomputedActivationMLP(*block.mlp.children())


class _RecomputedCore(nn.Module):
    def __init__(self, core: nn.Module) -> None:
        super().__init__()
        self.core = core

    def forward(self, q: Tensor, k: Tensor, v: Tensor, seed: int) -> Tensor:
        y: Tensor = checkpoint(
            self.core, q, k, v, seed, use_reentrant=True, preserve_rng_state=False
        )
        return y


class _RecomputedActivationMLP(MLP):
    def forward(self, x_BLD: Tensor) -> Tensor:
        hidden = self.up(x_BLD)
        if torch.compiler.is_compiling():
            # It cannot trace the hooks below, but recomputes a checkpoint's output too.
            traced: Tensor = self.out(checkpoint(self.activation, hidden, use_reentrant=False))
            return traced
        activated = self.activation(hidden)
        address, source = activated.data_ptr(), hidden.detach()

        def pack(saved: Tensor) -> Tensor | torch.Size:
            return saved.shape if saved.data_ptr() == address else saved

        def unpack(kept: Tensor | torch.Size) -> Tensor:
            if isinstance(kept, Tensor):
                return kept
            again: Tensor = self.activation.forward(source)  # not a call: ZeRO 3 traces those
            return again.view(kept)

        with saved_tensors_hooks(pack, unpack):
            y_BLD: Tensor = self.out(activated)
        return y_BLD
