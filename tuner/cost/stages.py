"""The pipeline stages that can be the slowest or the fullest.

`x` holds the knobs of many layouts as columns. Weights are counts of parameters, not bytes.
"""

from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import numpy as np

from tuner.cost.arrays import Array, LayoutColumns
from tuner.cost.engines import Engine
from tuner.spec.models.blocks import Architecture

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
        head = head_layers if engine.balances_head else None
        picked = [_candidates(model.layers, int(pp), head, _leading_dense(model)) for pp in depths]
        index, layers, sparse = (
            np.array(picked, dtype=np.float64).reshape(-1, 3, 3)[inverse].transpose(1, 2, 0)
        )
        is_first, is_last = 1.0 * (index == 0), 1.0 * (index == x.pp - 1)
        vocabulary = (
            np.ceil(model.vocab / (_VOCAB_MULTIPLE * x.mp)) * _VOCAB_MULTIPLE * model.hidden
        )
        copies = np.maximum(is_first, is_last) if model.is_tied else is_first + is_last
        experts = sparse * model.layer.expert_weights / x.ep / x.etp
        weights = experts + layers * (model.layer.split_weights / x.mp + model.layer.whole_weights)
        weights += (is_last if model.is_vit else copies) * vocabulary
        weights += is_first * model.input_weights
        spread = ((x.ep > 1) | (x.etp != x.mp)) * experts
        return cls(index, layers, is_first, is_last, vocabulary, weights, spread)


def layer_weights(model: Architecture, x: LayoutColumns) -> Array:
    """The matrix weights of one layer on one rank."""
    each: Array = model.layer.split_weights / x.mp + model.layer.expert_weights / x.ep / x.etp
    return each


def _leading_dense(model: Architecture) -> int:
    """The layers before the first with experts. Many such layers are taken to be spread evenly."""
    count, blocks = model.runs[0]
    is_dense = model.layer.routers and not any(block.routers for block in blocks)
    return count if is_dense and 4 * count <= model.layers else 0


@cache
def _candidates(layers: int, pp: int, head_layers: float | None, dense: int) -> list[list[float]]:
    """For the three stages in `Stages`: their indices, their layers, and their experts.

    Experts count in those of a mean layer. `head_layers` is as in `layers_by_stage`, and the first
    `dense` layers have no experts.
    """
    counts = layers_by_stage(layers, pp, head_layers)
    ends = zip(counts, accumulate(counts), strict=True)
    sparse = [min(count, max(0, end - dense)) * layers / (layers - dense) for count, end in ends]
    stages = [0, sparse.index(max(sparse)), pp - 1]
    return [[each[stage] for stage in stages] for each in (range(pp), counts, sparse)]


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
