"""Bytes that a forward keeps for its backward.

After Korthikanti et al. 2022, "Reducing Activation Recomputation in Large Transformer Models",
section 4, counted tensor by tensor so that gated MLPs and grouped KV heads are covered too.
"""

from dataclasses import dataclass

import numpy as np

from tuner.predict.arrays import Array, Knobs
from tuner.predict.setting import Setting
from tuner.predict.stages import Stages
from tuner.predict.traits import Traits


@dataclass(frozen=True)
class Activations:
    chunks_in_flight: Array
    chunk: Array  # what one micro-batch leaves in one of the stage's chunks
    layer: Array  # the same for one layer
    working: Array  # on top, while a layer's backward runs
    ends: Array  # the embedding's and the output layer's
    logits: Array
    in_transit: Array  # between stages


def chunks_in_flight(x: Knobs, stages: Stages) -> tuple[Array, Array]:
    """The most that await their backward under 1F1B, and their mean count of layers then."""
    later = x.pp - stages.index - 1
    warm_up = np.where(x.interleave > 1, 2 * later + (x.interleave - 1) * x.pp, later)
    count = np.minimum(warm_up + 1, x.micro_batches * x.interleave)
    # A stage's spare layers are in its first chunks, which wait longest: up to two rounds.
    each, spare = np.divmod(stages.layers, x.interleave)
    larger = np.minimum(count, spare * np.minimum(2 * x.pp, x.micro_batches))
    return count, each + larger / count


def activations_of(setting: Setting, traits: Traits, x: Knobs, stages: Stages) -> Activations:
    shape, element, is_cpu = setting.shape, setting.element_bytes, setting.profile.kind == "cpu"
    tokens = x.mbs * shape.seq / x.cp
    whole_stream = tokens * shape.hidden * element
    stream = whole_stream / x.stream_split
    mask = shape.has_dropout * (1 if is_cpu else 1 / element)  # for each byte that is dropped from

    heads = tokens * element * (shape.q_size + 2 * shape.kv_size) / x.mp
    hidden_units = tokens * shape.top_k * element * shape.ffn / x.mp
    scores = tokens * shape.seq * shape.heads / x.mp * (not setting.has_flash)
    if is_cpu and not setting.has_flash:
        # torch's plain kernel keeps fp32 copies of its inputs, and lets the inputs go.
        score_bytes, kept_heads = 4, heads * x.selective
        core = scores * 3 * score_bytes + heads * score_bytes / element
    else:
        score_bytes, kept_heads = element, heads
        core = scores * score_bytes * (1 + shape.has_dropout + mask)
    mlp = hidden_units * (3 if shape.is_llama else 2)
    # Two norms' inputs and outputs, two dropout masks, and the attention's output.
    attended = tokens * element * shape.q_size / x.mp
    rest = stream * (4 + 2 * mask) + attended
    if shape.experts > 1:  # each token's copies on the way to its experts, and on the way back
        mlp += 2 * shape.top_k * whole_stream
        rest += traits.is_deepspeed_engine * (whole_stream - stream)  # the router's whole input
    # On a CPU, RMSNorm is made of several operators, which keep fp32 tensors between them.
    norm = is_cpu * shape.is_llama * (1 if element == 4 else 3)
    rest += 2 * norm * stream
    # The kernel's output stays beside the copy that went back to the sequence's ranks.
    core += traits.trades_heads * (x.cp > 1) * setting.has_flash * attended
    whole_layer = rest + kept_heads + core + mlp
    recomputed = x.selective * (core + hidden_units * traits.recomputes_activation)

    in_flight, layers = chunks_in_flight(x, stages)
    span = np.clip(np.ceil(layers), 1, x.recompute_layers)
    checkpoint = np.where(x.partition_activations, whole_stream / x.mp, stream)
    checkpoints = np.where(span > 1, np.ceil(layers / span), layers)
    layer = np.where(x.full, checkpoint, whole_layer - recomputed)
    # The MLP's backward comes first, and has freed its part when the attention's begins.
    in_attention = recomputed + scores * score_bytes - mlp
    working = x.full * (span * whole_layer - stream) + stream
    working += np.maximum(hidden_units + stream, in_attention)

    output = traits.keeps_stage_outputs * (x.pp > 1) * stream
    embedded = np.minimum(in_flight, x.pp * np.minimum(x.interleave, 2))
    ends_stream = whole_stream if traits.is_deepspeed_engine else stream
    predicted = x.mbs if shape.is_vit else tokens
    logits = stages.is_last * predicted * stages.vocabulary_weights / shape.hidden
    sent = np.where(x.scatter_gather, whole_stream / x.mp, stream) * (x.pp > 1)
    return Activations(
        chunks_in_flight=in_flight,
        chunk=np.where(x.full, checkpoints, layers) * layer + output,
        layer=layer,
        working=working,
        ends=stages.is_first * embedded * (ends_stream * mask + tokens * shape.patch_size * element)
        + stages.is_last * ends_stream * (1 if shape.is_vit else 2 + norm),
        logits=logits * traits.logit_bytes,
        in_transit=sent * np.minimum(3, x.micro_batches * x.interleave - 1),
    )
