"""Initial weights. Any window of a matrix can be made alone, so a rank makes only its shard."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from trials.models.randomness import derive_seed

TIED_WEIGHT = "embeddings.tokens.weight"
_STD = 0.02
_ROWS_A_SEED = 128


@dataclass(frozen=True)
class Split:
    """The tensor is part `index` of `parts` equal ones along `dim` of the whole."""

    dim: int = 0
    index: int = 0
    parts: int = 1


@torch.no_grad()
def initialise(tensor: Tensor, name: str, split: Split, *, layers: int, seed: int) -> None:
    """Fill `tensor` with its part of the whole model's parameter `name`, as GPT-2 does."""
    if tensor.dim() == 1:
        tensor.fill_(0.0 if name.endswith("bias") else 1.0)
        return
    feeds_residual = name.endswith(".out.weight")
    std = _STD / math.sqrt(2 * layers) if feeds_residual else _STD
    rows, columns = tensor.shape
    top = split.index * rows if split.dim == 0 else 0
    left, width = (split.index * columns, split.parts * columns) if split.dim else (0, columns)
    generator = torch.Generator(tensor.device)
    for band_top in range(top - top % _ROWS_A_SEED, top + rows, _ROWS_A_SEED):
        generator.manual_seed(derive_seed(seed, name, band_top))
        band = torch.empty(_ROWS_A_SEED, width, device=tensor.device)
        band.normal_(std=std, generator=generator)
        start, stop = max(band_top, top), min(band_top + _ROWS_A_SEED, top + rows)
        tensor[start - top : stop - top] = band[
            start - band_top : stop - band_top, left : left + columns
        ]
