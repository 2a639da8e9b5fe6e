"""A count sketch of a model's tensors: a few numbers that keep the distances between them.

A tensor's signs depend only on its size. So a sum of sketches depends on no name, order or wrapper,
and the stages of a pipeline add up to the whole model (Charikar, Chen and Farach-Colton 2002).
"""

from __future__ import annotations

import sys
from typing import Any

SIZE = 64  # distances are then right within about 10%
_WIDTH = 67 * SIZE  # no usual row length, or a gradient of low rank would fall on one sum
_CHUNK = 1024 * _WIDTH
_MOST_GATHERED = 2**30  # elements; a larger tensor might not fit on one device


def sketch_of(tensor: Any) -> Any:
    """The tensor's sketch, on the host. A DTensor is gathered, so every rank must ask for it."""
    torch = sys.modules["torch"]
    if hasattr(tensor, "full_tensor"):
        if tensor.numel() > _MOST_GATHERED:
            return torch.zeros(SIZE, dtype=torch.float64, device="cpu")
        tensor = tensor.full_tensor()
    flat = (tensor.to_dense() if tensor.is_sparse else tensor).detach().reshape(-1)
    generator = torch.Generator().manual_seed(len(flat))

    def signs(*shape: int) -> Any:
        bits = torch.randint(2, shape, generator=generator, device="cpu")
        return (2.0 * bits - 1).to(flat.device)

    sums = torch.zeros(_WIDTH, dtype=torch.float64, device=flat.device)
    for part in flat.split(_CHUNK):
        rows = torch.nn.functional.pad(part.float(), (0, -len(part) % _WIDTH)).view(-1, _WIDTH)
        sums += (rows * signs(len(rows), 1)).sum(0)
    return (sums * signs(_WIDTH)).view(-1, SIZE).sum(0).cpu()


def perturb(parameter: Any, rounding: float) -> None:
    """Multiplies each of this rank's weights by 1 + a rounding error, as its replicas do."""
    torch, own = sys.modules["torch"], getattr(parameter, "ds_tensor", parameter).data
    own = own.to_local() if hasattr(own, "to_local") else own
    if own.is_floating_point() and own.ndim and own.numel() and not own.is_meta:
        generator = torch.Generator(own.device).manual_seed(own.numel())
        for part in own.split(max(1, _CHUNK * len(own) // own.numel())):
            errors = torch.empty(part.shape, device=own.device, dtype=torch.float32)
            part.copy_(part + part * errors.uniform_(-rounding, rounding, generator=generator))
