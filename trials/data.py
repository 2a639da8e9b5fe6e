"""Synthetic tokens. A step's samples are the same under every layout."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trials.config import Config
from trials.models.randomness import derive_seed


@dataclass(frozen=True)
class MicroBatch:
    tokens: Tensor
    labels: Tensor
    seed: int  # for dropout


def micro_batches(
    config: Config, step: int, dp_index: int, device: torch.device
) -> list[MicroBatch]:
    """One dp rank's share of a step.

    Each sample counts through the vocabulary from a random start with a small stride, so there
    is something to learn and the loss falls.
    """
    layout, shape = config.layout, config.shape
    generator = torch.Generator().manual_seed(derive_seed(config.seed, "data", step))
    share = layout.gbs // layout.dp
    mine = slice(dp_index * share, (dp_index + 1) * share)
    starts = torch.randint(shape.vocab, (layout.gbs, 1), generator=generator)[mine].to(device)
    strides = torch.randint(1, 4, (layout.gbs, 1), generator=generator)[mine].to(device)
    samples = (starts + strides * torch.arange(shape.seq + 1, device=device)) % shape.vocab
    return [
        MicroBatch(
            tokens=rows[:, :-1],
            labels=rows[:, 1:],
            seed=derive_seed(config.seed, "dropout", step, mine.start + index * layout.mbs),
        )
        for index, rows in enumerate(samples.split(layout.mbs))
    ]
