"""Random numbers keyed by what they are for, so that no layout changes them."""

import hashlib

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def derive_seed(*keys: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=7).digest())


def reseed(device: torch.device, *keys: int | str) -> None:
    """Seed the default generator: fused dropout and attention kernels accept no other."""
    is_cuda = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator
    generator.manual_seed(derive_seed(*keys))


class SeededDropout(nn.Module):
    """Dropout whose mask depends only on the micro-batch's seed and the place in the model.

    So mp ranks drop the same elements of the activations that they share, and a recomputed
    forward repeats the first one, with no generator state to save or to keep in step.
    """

    def __init__(self, probability: float, place: str) -> None:
        super().__init__()
        self.probability = probability
        self.place = place

    def forward(self, x: Tensor, seed: int) -> Tensor:
        if not (self.training and self.probability):
            return x
        reseed(x.device, seed, self.place)
        return F.dropout(x, self.probability)
