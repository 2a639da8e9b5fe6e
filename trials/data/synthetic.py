"""Made-up samples with something to learn in them, so that the loss falls."""

import math

import torch
from torch import Tensor

from trials.config import Config
from trials.models.randomness import derive_seed
from trials.models.shape import CHANNELS, Shape


def draws(config: Config, step: int) -> tuple[Tensor, Tensor]:
    """For each sample of the step, a word or a class, and a small number."""
    generator = torch.Generator().manual_seed(derive_seed(config.seed, "data", step))
    size = config.layout.gbs, 1
    words = torch.randint(config.shape.vocab, size, generator=generator)
    return words, torch.randint(1, 4, size, generator=generator)


def tokens(shape: Shape, starts: Tensor, strides: Tensor) -> Tensor:
    """Each counts through the vocabulary."""
    return (starts + strides * torch.arange(shape.seq + 1, device=starts.device)) % shape.vocab


def images(shape: Shape, classes: Tensor, phases: Tensor) -> Tensor:
    """Stripes, whose width tells the class."""
    side = math.isqrt(shape.seq - 1) * shape.patch
    pixels = torch.arange(CHANNELS * side * side, device=classes.device) % shape.patch
    return (
        ((classes + 1) * 3 / shape.vocab * pixels + phases / 4)
        .sin_()
        .view(-1, CHANNELS, side, side)
    )
