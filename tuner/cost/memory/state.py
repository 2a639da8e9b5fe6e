"""Bytes of weights, gradients and optimizer state, after Rajbhandari et al. 2020, section 5.

`x` holds the knobs of many layouts as columns. The built-in trainer is tune's own, on DeepSpeed.
"""

from dataclasses import dataclass

import numpy as np

from tuner.adapters.builtin.trainer import LARGEST_BUCKET, bucket_elements
from tuner.cost.arrays import Array, LayoutColumns
from tuner.cost.cases import Setting
from tuner.cost.engines import Engine, engine_of
from tuner.cost.stages import Stages, layer_weights
from tuner.knobs.switches import HSDP, NARROW_STATE, OFFLOAD

_ADAM_BYTES = 8  # two moments in fp32
_MASTER_BYTES = 4  # an fp32 copy of the weight
_DEEPSPEED_FLATTENS = 5e8  # gradients at a time, without ZeRO: its MEMORY_OPT_ALLREDUCE_SIZE


@dataclass(frozen=True)
class Buffers:
    """The bytes of temporary buffers on top of the model state, at each moment of the step."""

    at_loss: Array
    early_in_backward: Array
    late_in_backward: Array
    late_in_first_backward: Array
    at_embedding: Array  # the end of a backward
    reducing: Array
    updating: Array


@dataclass(frozen=True)
class ModelState:
    """The bytes of model state on one rank, for each stage and layout."""

    weights: Array
    gradients: Array
    kept_gradients: Array  # between steps, by a trainer that frees the rest
    optimizer: Array
    buffers: Buffers


def state_of(setting: Setting, engine: Engine, x: LayoutColumns, stages: Stages) -> ModelState:
    """Counts one rank's model state and buffers under each layout's ZeRO stage."""
    element, experts = setting.element_bytes, stages.spread_weights
    is_built_in, shards = engine.is_built_in, shard_group(setting, x)

    def share(from_stage: int) -> Array:
        """A rank's weights outside ep, for state that ZeRO shards from this stage on."""
        return (stages.weights - experts) / np.where(x.zero >= from_stage, shards, 1)

    def expert_share(from_stage: int) -> Array:
        """The same for experts under ep. The built-in trainer shards them only as ZeRO 1 does."""
        is_split = (x.zero >= from_stage) & (from_stage == 1 or not is_built_in)
        group = np.maximum(1, x.expert_replicas * shards / x.replicas)
        return experts / np.where(is_split, group, 1)

    # Adapters are few, and train in fp32 whatever the frozen weights are.
    trained, has_master = setting.trained_share, setting.has_master or setting.trained_share < 1
    moments = _ADAM_BYTES / (1 + np.maximum(x[NARROW_STATE], not has_master and element == 2))
    master = (has_master and element == 2) * _MASTER_BYTES
    kept = trained * (1 - x[OFFLOAD])
    # DeepSpeed's ZeRO keeps a master copy even of fp32 weights.
    optimizer = share(1) * (moments + np.where(is_built_in & (x.zero > 0), _MASTER_BYTES, master))
    has_weights = 1 - (engine.gathers_from_master and master > 0) * (x.zero == 3)
    shard, expert_shard = share(1) * kept, expert_share(1) * kept  # what this rank updates
    defers = {"while accumulating": x.micro_batches > 1, "in a pipeline": x.pp > 1}
    gradients = np.where(
        defers.get(engine.defers_reduction, False), stages.weights, share(2) + expert_share(2)
    )
    return ModelState(
        weights=(share(3) + expert_share(3)) * element * has_weights,
        gradients=gradients * engine.gradient_bytes * trained,
        kept_gradients=expert_share(2) * engine.gradient_bytes * trained,
        optimizer=(optimizer + expert_share(1) * (moments + master)) * kept,
        buffers=_deepspeed_buffers(setting, x, stages, shard, expert_shard)
        if is_built_in
        else _megatron_buffers(setting, x, stages, shard + expert_shard),
    )


def shard_group(setting: Setting, x: LayoutColumns) -> Array:
    """The number of ranks over which ZeRO shards: all replicas, or under HSDP a node's."""
    on_a_node = np.clip(setting.gpus_per_node // x.mp, x.cp, x.replicas)
    return np.where(x[HSDP], on_a_node, x.replicas)


def _megatron_buffers(setting: Setting, x: LayoutColumns, stages: Stages, shard: Array) -> Buffers:
    """The buffers of every engine but the built-in one, on a rank that updates `shard` weights."""
    engine, layer = engine_of(setting), layer_weights(setting.model, x)
    shapes = setting.model.layer.split_weights / x.mp + stages.is_last * stages.vocabulary_weights
    spare = engine.has_gradient_buffers * shapes
    # ZeRO 2 holds one unit's whole gradient at a time, and ZeRO 3 its weights as well.
    in_transit = np.maximum(x.zero - 1, 0) * np.maximum(layer, stages.vocabulary_weights)
    held = (spare + in_transit) * setting.element_bytes
    return Buffers(held, held, held, held, held, held, shard * engine.update_bytes)


def _deepspeed_buffers(
    setting: Setting, x: LayoutColumns, stages: Stages, shard: Array, expert_shard: Array
) -> Buffers:
    """The buffers of DeepSpeed's ZeRO stages, with the built-in trainer's bucket size.

    They follow DeepSpeed's `engine.py`, `stage_1_and_2.py` and `stage3.py`. `shard` and
    `expert_shard` count the weights that this rank's optimizer updates.
    """
    model, element, engine = setting.model, setting.element_bytes, engine_of(setting)
    weights = stages.weights - stages.spread_weights  # those that DeepSpeed has

    def by_zero(*counts: Array | int) -> Array:
        """Takes a count of elements for each of ZeRO 0 to 3, and returns each layout's in bytes."""
        elements: Array = np.select([x.zero == stage for stage in range(4)], counts)
        return elements * element

    matrix = model.hidden * model.widest / x.mp
    bucket = np.minimum(bucket_elements(model) / x.mp, LARGEST_BUCKET)
    has_vocabulary = stages.is_last if model.is_vit else np.maximum(stages.is_first, stages.is_last)
    vocabulary: Array = has_vocabulary * stages.vocabulary_weights
    tied = model.is_tied * vocabulary
    # A new gradient lies beside the sum that it joins; the tied embedding's, until its second use.
    accumulates = np.where(x.micro_batches > 1, 1.0, 0.0)
    is_one_stage = np.where(x.pp == 1, 1.0, 0.0)
    late = accumulates * (matrix + is_one_stage * tied)
    early = np.maximum(late, accumulates * stages.is_last * vocabulary)
    # A tied embedding holds the gradients of its two uses, and their sum.
    last = accumulates * vocabulary + 2 * is_one_stage * tied
    reduces = is_one_stage * (x.ep == 1) * bucket  # else that is left to a closing backward
    apart = (1 - is_one_stage) * tied  # a pipeline sums the tied gradient outside DeepSpeed
    flattened = np.where(x.replicas > 1, np.minimum(weights, _DEEPSPEED_FLATTENS), 0)
    whole = bucket + vocabulary
    sharding, gathering = shard + 2 * bucket + whole, 2 * bucket + whole + vocabulary
    return Buffers(
        at_loss=by_zero(0, 0, accumulates * (whole - reduces + apart), vocabulary),
        early_in_backward=by_zero(
            early, early + reduces, bucket + whole + apart, 2 * bucket + whole
        ),
        late_in_backward=by_zero(late, late + reduces, sharding, gathering),
        # A pipeline's ZeRO 2 makes its share of the gradients only as that backward ends.
        late_in_first_backward=by_zero(
            late, late + reduces, np.where(is_one_stage, sharding, bucket), gathering
        ),
        at_embedding=by_zero(last, last + reduces, shard + last + 2 * bucket + apart, 0),
        reducing=by_zero(flattened, shard + bucket + apart, shard + bucket + whole + apart, bucket),
        updating=np.maximum(
            by_zero(0, 2 * shard - weights, shard, shard + bucket) + shard * engine.update_bytes,
            expert_shard * engine.update_bytes - by_zero(weights, weights, shard, shard),
        ),
    )
