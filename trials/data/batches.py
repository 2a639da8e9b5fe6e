"""One rank's micro-batches for a step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from trials.config import Config
from trials.data import synthetic
from trials.data.tokens import Corpus
from trials.models.randomness import derive_seed


@dataclass(frozen=True)
class MicroBatch:
    inputs: Callable[[], Tensor]  # made when they are needed: a whole step's images are large
    labels: Tensor
    seed: int  # for dropout


class Batches:
    def __init__(self, config: Config, dp_index: int, cp_index: int, device: torch.device) -> None:
        self._config, self._cp_index, self._device = config, cp_index, device
        share = config.layout.gbs // config.layout.dp
        self._mine = slice(dp_index * share, (dp_index + 1) * share)
        self._corpus = Corpus(config) if config.data else None

    def of_step(self, step: int) -> list[MicroBatch]:
        config, mbs = self._config, self._config.layout.mbs
        if config.shape.arch == "vit":
            classes, phases = (
                each[self._mine].to(self._device) for each in synthetic.draws(config, step)
            )
            parts = [
                (partial(synthetic.images, config.shape, own, phase), own)
                for own, phase in zip(classes.split(mbs), phases.split(mbs), strict=True)
            ]
        else:
            length = config.shape.seq // config.layout.cp
            start = self._cp_index * length
            rows = self._tokens(step)[:, start : start + length + 1].split(mbs)
            parts = [(partial(own.narrow, 1, 0, length), own[:, 1:]) for own in rows]
        cp_key = (self._cp_index,) if self._cp_index else ()
        return [
            MicroBatch(
                *part,
                derive_seed(config.seed, "dropout", step, self._mine.start + n * mbs, *cp_key),
            )
            for n, part in enumerate(parts)
        ]

    def _tokens(self, step: int) -> Tensor:
        if self._corpus:
            first = step * self._config.layout.gbs
            numbers = range(first + self._mine.start, first + self._mine.stop)
            return torch.from_numpy(self._corpus.samples(numbers)).to(self._device)
        starts, strides = (
            each[self._mine].to(self._device) for each in synthetic.draws(self._config, step)
        )
        return synthetic.tokens(self._config.shape, starts, strides)
