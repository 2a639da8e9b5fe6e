"""The pipeline stages that can be the slowest or the fullest."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from tuner.predict.arrays import Array, Knobs
from tuner.predict.setting import Shape
from tuner.predict.traits import Traits


@dataclass(frozen=True)
class Stages:
    """Three rows: the first stage, the earliest with the most layers, and the last."""

    index: Array
    layers: Array
    is_first: Array
    is_last: Array
    vocabulary_weights: Array  # one copy of the embedding, on one rank
    weights: Array  # all of a rank's
    spread_weights: Array  # those of them that are experts under ep

    @classmethod
    def of(cls, shape: Shape, traits: Traits, x: Knobs) -> "Stages":
        head_layers = shape.vocab * shape.hidden / shape.active_weights
        depths, inverse = np.unique(x.pp, return_inverse=True)
        picked = [
            _candidates(shape.layers, int(pp), head_layers if traits.balances_head else None)
            for pp in depths
        ]
        index, layers = (
            np.array(picked, dtype=np.float64).reshape(-1, 2, 3)[inverse].transpose(1, 2, 0)
        )
        is_first, is_last = 1.0 * (index == 0), 1.0 * (index == x.pp - 1)
        vocabulary = np.ceil(shape.vocab / (64 * x.mp)) * 64 * shape.hidden
        copies = np.maximum(is_first, is_last) if shape.is_tied else is_first + is_last
        inputs = shape.patch_size + (0 if shape.is_rotary else max(shape.seq, shape.positions))
        unsplit = (2 if shape.is_llama else 6) + (shape.experts if shape.experts > 1 else 0)
        weights = layers * (shape.layer_weights(x.ep) / x.mp + unsplit * shape.hidden)
        weights += (is_last if shape.is_vit else copies) * vocabulary
        weights += is_first * inputs * shape.hidden
        spread = (x.ep > 1) * layers * shape.experts / x.ep * shape.mlp_weights / x.mp
        return cls(index, layers, is_first, is_last, vocabulary, weights, spread)


@cache
def _candidates(layers: int, pp: int, head_layers: float | None) -> tuple[list[int], list[int]]:
    counts = layers_by_stage(layers, pp, head_layers)
    stages = [0, counts.index(max(counts)), pp - 1]
    return stages, [counts[stage] for stage in stages]


def layers_by_stage(layers: int, pp: int, head_layers: float | None = None) -> list[int]:
    """`head_layers` is the output layer's cost, where the trainer counts it in the cut."""
    if head_layers is None:
        each, spare = divmod(layers, pp)
        return [each + (pp - 1 - spare <= stage < pp - 1) for stage in range(pp)]
    counts, stage = [0] * pp, 0
    for placed in range(1, layers + 1):
        counts[stage] += 1
        stage += placed > (layers + head_layers) * (stage + 1) / pp
    return counts
