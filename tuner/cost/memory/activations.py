"""Bytes that a forward keeps for its backward.

After Korthikanti et al. 2022, "Reducing Activation Recomputation in Large Transformer Models",
section 4, counted tensor by tensor so that gated MLPs and grouped KV heads are covered too.

`x` holds the knobs of many layouts as columns. A chunk is a run of a pipeline stage's layers: a
stage has `interleave` of them. One is in flight from a micro-batch's forward to its backward.
"""

from dataclasses import dataclass

import numpy as np

from tuner.cost.arrays import Array, LayoutColumns
from tuner.cost.cases import Setting
from tuner.cost.engines import Engine
from tuner.cost.stages import Stages
from tuner.knobs.switches import COMPILE, EP_OVERLAP, FP8, RECOMPUTE_MODULES, SWITCHES_BY_NAME

# `scripts/bench memory` checks these three against the built-in trainer's peaks.
_PLAIN_SCORE_COPIES = 3  # the softmax's output, the dropout's mask and its output
_HALF_NORM_COPIES = 3  # of the norm's input, in its own bytes
_IN_TRANSIT = 3  # the most tensors that wait between two stages
_KEPT_BY_OPERATION = 0.45  # of a Llama layer: its input, the attention's and every other matmul's
_COMPILED_LOGITS = 0.75  # torchtitan's Llama 3 8B holds 5 GiB less when compiled
_LOSS_CHUNKS = 8  # torchtitan's default


@dataclass(frozen=True)
class Activations:
    """The bytes of activations on one rank, with a row for each of the candidate `Stages`."""

    chunks_in_flight: Array  # a count, not bytes
    chunk: Array  # what one micro-batch leaves in one of the stage's chunks
    layer: Array  # the same for one layer
    working: Array  # on top, while a layer's backward runs
    ends: Array  # the embedding's and the output layer's
    logits: Array
    in_transit: Array  # between stages


def chunks_in_flight(x: LayoutColumns, stages: Stages) -> tuple[Array, Array]:
    """The most chunks that await their backward under 1F1B, and their mean number of layers."""
    later = x.pp - stages.index - 1
    warm_up = np.where(x.interleave > 1, 2 * later + (x.interleave - 1) * x.pp, later)
    count = np.minimum(warm_up + 1 + x[EP_OVERLAP] * (x.pp > 1), x.micro_batches * x.interleave)
    # A stage's spare layers are in its first chunks, which wait longest: up to two rounds.
    each, spare = np.divmod(stages.layers, x.interleave)
    larger = np.minimum(count, spare * np.minimum(2 * x.pp, x.micro_batches))
    return count, each + larger / count


def activations_of(
    setting: Setting, engine: Engine, x: LayoutColumns, stages: Stages
) -> Activations:
    """Counts the activation bytes that one rank keeps, for each stage and layout."""
    model, element, is_cpu = setting.model, setting.element_bytes, setting.profile.kind == "cpu"
    tokens, block = x.mbs * model.seq / x.cp, model.layer
    whole_stream = tokens * model.hidden * element
    stream = whole_stream / x.stream_split
    mask = model.has_dropout * (1 if is_cpu else 1 / element)  # for each byte that is dropped from

    heads = tokens * element * (block.q_size + 2 * block.kv_size) / x.mp
    hidden_units = tokens * element * block.mlp_units / x.mp
    scores = tokens * model.seq * block.heads / x.mp * (not setting.has_flash)
    if is_cpu and not setting.has_flash:
        # torch's plain kernel keeps fp32 copies of its inputs, and lets the inputs go.
        score_bytes, kept_heads = 4, heads * x.selective
        core = scores * _PLAIN_SCORE_COPIES * score_bytes + heads * score_bytes / element
    else:
        score_bytes, kept_heads = element, heads
        core = scores * score_bytes * (1 + model.has_dropout + mask)
    mlp = tokens * element * block.kept_mlp_units / x.mp
    # Two norms' inputs and outputs, two dropout masks, and the attention's output.
    attended = tokens * element * block.q_size / x.mp
    rest = stream * (4 + 2 * mask) + attended
    # Each token's copies on the way to its experts and on the way back; the router's whole input.
    # Megatron's unpermutation needs no copy for its backward, and each mp rank routes its own.
    arrived = whole_stream if engine.is_built_in else stream * x.etp
    mlp += (2 - engine.has_moe_switches) * block.routed_copies * arrived
    rest += block.routers * engine.is_built_in * (whole_stream - stream)
    # On a CPU, RMSNorm is made of several operators, which keep fp32 tensors between them.
    norm = is_cpu * model.has_rms_norm * (1 if element == 4 else _HALF_NORM_COPIES)
    rest += 2 * norm * stream
    # The kernel's output stays beside the copy that went back to the sequence's ranks.
    core += engine.uses_ulysses * (x.cp > 1) * setting.has_flash * attended
    whole_layer = rest + kept_heads + core + mlp
    # The inputs of the matmuls are kept in one byte.
    whole_layer -= x[FP8] * (2 * stream + hidden_units + block.routed_copies * arrived) / 2
    activations = (2 * stream + hidden_units) * (1 - x[FP8] / 2) + model.is_latent * heads
    if engine.selective == "operations":
        recomputed = (1 - _KEPT_BY_OPERATION) * whole_layer
    else:
        of_the_core = core + hidden_units * (engine.selective == "core and activation")
        with_mlp = activations + mlp * (1 - x[FP8] / 4) - hidden_units * (1 - x[FP8] / 2)
        recomputed = np.choose(
            x[RECOMPUTE_MODULES].astype(int), [of_the_core, activations, with_mlp]
        )
    recomputed = recomputed * x.partly

    in_flight, layers = chunks_in_flight(x, stages)
    span, redone = np.clip(np.ceil(layers), 1, x.recompute_layers), x.redone(model.layers)
    checkpoint = np.where(x.partition_activations, whole_stream / x.mp, stream)
    checkpoints = np.where(span > 1, np.ceil(layers / span), layers)
    layer = redone * checkpoint + (1 - redone) * (whole_layer - recomputed)
    # The MLP's backward comes first, and has freed its part when the attention's begins.
    in_attention = recomputed + scores * score_bytes - mlp
    working = (redone > 0) * (span * whole_layer - stream) + stream
    working += np.maximum(hidden_units + stream, in_attention)

    output = engine.keeps_stage_outputs * (x.pp > 1) * stream
    embedded = np.minimum(in_flight, x.pp * np.minimum(x.interleave, 2))
    ends_stream = whole_stream if engine.is_built_in else stream
    predicted = x.mbs if model.is_vit else tokens
    logits = stages.is_last * predicted * stages.vocabulary_weights / model.hidden
    is_chunked = np.maximum(x[SWITCHES_BY_NAME["liger"]], setting.chunks_loss)
    chunks = np.where(is_chunked, _LOSS_CHUNKS, 1)
    logits = logits / chunks * np.where(x[COMPILE], _COMPILED_LOGITS, 1)
    sent = np.where(x.scatter_gather, whole_stream / x.mp, stream) * (x.pp > 1)
    return Activations(
        chunks_in_flight=in_flight,
        chunk=np.where(x.full, checkpoints, layers) * layer + output,
        layer=layer,
        working=working,
        ends=stages.is_first * embedded * (ends_stream * mask + tokens * model.patch_size * element)
        + stages.is_last * ends_stream * (1 if model.is_vit else 2 + norm),
        logits=logits * engine.logit_bytes,
        in_transit=sent * np.minimum(_IN_TRANSIT, x.micro_batches * x.interleave - 1),
    )
