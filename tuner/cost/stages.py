"""The pipeline stages that can be the slowest or the fullest.

`x` holds the knobs of many layouts as columns. Weights are counts of parameters, not bytes.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from tuner.cost.arrays import Array, LayoutColumns
from tuner.cost.engines import Engine
from tuner.spec.blocks import Architecture

_VOCAB_MULTIPLE = 64  # a rank's share is padded to it, as in the built-in trainer


@dataclass(frozen=True)
class Stages:
    """The stages that may be the slowest or the fullest, for each layout.

    Each has a row: the first stage, the earliest with the most layers, and the last.
    """

    index: Array
    layers: Array
    is_first: Array
    is_last: Array
    vocabulary_weights: Array  # one copy of the embedding, on one rank
    weights: Array  # all of a rank's
    spread_weights: Array  # those of them that are experts under ep

    @classmethod
    def of(cls, model: Architecture, engine: Engine, x: LayoutColumns) -> "Stages":
        """Cuts the model into each layout's stages, and counts the weights on a rank of each."""
        head_layers = model.vocab * model.hidden / model.layer.active_weights
        depths, inverse = np.unique(x.pp, return_inverse=True)
        picked = [
            _candidates(model.layers, int(pp), head_layers if engine.balances_head else None)
            for pp in depths
        ]
        index, layers = (
            np.array(picked, dtype=np.float64).reshape(-1, 2, 3)[inverse].transpose(1, 2, 0)
        )
        is_first, is_last = 1.0 * (index == 0), 1.0 * (index == x.pp - 1)
        vocabulary = (
            np.ceil(model.vocab / (_VOCAB_MULTIPLE * x.mp)) * _VOCAB_MULTIPLE * model.hidden
        )
        copies = np.maximum(is_first, is_last) if model.is_tied else is_first + is_last
        weights = layers * (layer_weights(model, x) + model.layer.whole_weights)
        weights += (is_last if model.is_vit else copies) * vocabulary
        weights += is_first * model.input_weights
        experts = (x.ep > 1) * layers * model.layer.expert_weights / x.ep / x.mp
        return cls(index, layers, is_first, is_last, vocabulary, weights, experts)


def layer_weights(model: Architecture, x: LayoutColumns) -> Array:
    """The matrix weights of one layer on one rank."""
    return (model.layer.split_weights + model.layer.expert_weights / x.ep) / x.mp


@cache
def _candidates(layers: int, pp: int, head_layers: float | None) -> tuple[list[int], list[int]]:
    """The indices of the three stages in `Stages`, and the number of layers on each.

    `head_layers` is as in `layers_by_stage`.
    """
    counts = layers_by_stage(layers, pp, head_layers)
    stages = [0, counts.index(max(counts)), pp - 1]
    return stages, [counts[stage] for stage in stages]


def layers_by_stage(layers: int, pp: int, head_layers: float | None = None) -> list[int]:
    """The number of layers on each pipeline stage.

    `head_layers` is the output layer's cost in layers, where the trainer counts it in the cut.
    """
    if head_layers is None:
        each, spare = divmod(layers, pp)
        return [each + (pp - 1 - spare <= stage < pp - 1) for stage in range(pp)]
    counts, stage = [0] * pp, 0
    for placed in range(1, layers + 1):
        counts[stage] += 1
        stage += placed > (layers + head_layers) * (stage + 1) / pp
    return counts
