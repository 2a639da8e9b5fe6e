"""What a step asks of a device, its links and its host, in seconds at the profile's rates.

Matrix work follows Narayanan et al. 2021, "Efficient Large-Scale Language Model Training on GPU
Clusters" (appendix), and mp traffic its section 3.2. ZeRO's traffic follows Rajbhandari et al.
2020, "ZeRO", section 7, and that of experts Liu et al. 2025, "MoE Parallel Folding". Counts of
bytes and launches are rough, and a fitted scale corrects each.

The profile is the hardware's rates and latencies. `x` holds the knobs of many layouts as columns.
"""

from dataclasses import dataclass

import numpy as np

from tuner.cost.arrays import Array, Columns, LayoutColumns
from tuner.cost.cases import Setting
from tuner.cost.engines import Engine, engine_of
from tuner.cost.links import Links
from tuner.cost.memory.state import shard_group
from tuner.cost.stages import Stages, layer_weights
from tuner.knobs import switches as on
from tuner.spec.models.blocks import FLOPS_A_WEIGHT

# Assumed orders of magnitude. Each has a scale in `timing.SPREADS`.
_LAUNCH_PASS_S = 0.7e-3  # the host's time to launch one pass through a layer
_LAUNCH_COLLECTIVE_S = 0.1e-3
_KERNEL_TAILS_S = 0.1e-3  # a pass's kernels each start and end with the device part idle
_ROUTING_PASS_S = 2e-3  # the host's time to route, sort and dispatch tokens in one pass
_HOP_S = 1e-3  # the host's time to hand a micro-batch on and its gradient back
_MLP_KERNEL_SHARE = 1 / 3  # of a layer's kernels; each of a rank's experts repeats them
_CORE_KERNEL_SHARE = 1 / 4  # the attention core's, which selective recomputation repeats
# How often a pass reads or writes each element: rough counts over unfused kernels.
_STREAM_TRIPS, _HEAD_TRIPS, _MLP_TRIPS = 10, 6, 3
_ROUTED_TRIPS, _SCORE_TRIPS, _LOGIT_TRIPS = 8, 6, 5
_EAGER_TRIPS = 2  # times as many again, where norms and RoPE run as fp32 operators one by one
_ADAPTER_TRIPS = 60  # of the stream: LoRA's casts, dropouts and sums on four projections
_CAST_BYTES = 3  # to read an element and write it in fp8
_FUSED = 0.5  # the share of its trips that a fused kernel is left with
_HOST_UPDATES = 1e9  # parameters a second, for one rank's Adam on the host and its transfers
# The share of the interleaved bubble that each of `SCHEDULE`'s values leaves (Qi et al. 2024).
_BUBBLES = np.array([1, 0.5, 0.4, 0.4])
_UPDATE_BYTES = 40  # that Adam moves for a parameter, with its clipping and casts; assumed
_FLASH_EFFICIENCY = 0.55  # of a large matmul's rate; Dao 2023, "FlashAttention-2"
_CUDNN_EFFICIENCY = 0.7  # Shah et al. 2024, "FlashAttention-3", for H100 and a causal mask


@dataclass(frozen=True)
class Work(Columns):
    """The seconds of each kind of work at the profile's rates, and what says how they add up."""

    # Traffic has three rows of seconds: for bytes inside a node, bytes across nodes, and latency.
    seconds: dict[str, Array]
    layers: Array
    most_layers: Array
    last_layers: Array
    bubble_share: Array  # of 1F1B's
    overlaps_dp: Array
    hides_cp: Array  # behind the attention
    is_asynchronous: Array  # the host runs ahead of the device


def work_of(setting: Setting, x: LayoutColumns) -> Work:
    """Counts the compute, memory traffic, communication and kernel launches of each layout."""
    model, engine, ones = setting.model, engine_of(setting), np.ones_like(x.mp)
    stages = Stages.of(model, engine, x)
    return Work(
        seconds=_on_the_device(setting, engine, x, stages)
        | _between_ranks(setting, engine, x, stages)
        | _over_replicas(setting, engine, x, stages),
        layers=model.layers * ones,
        most_layers=stages.layers.max(axis=0),
        last_layers=stages.layers[-1],
        bubble_share=_BUBBLES[x[on.SCHEDULE].astype(int)] / x.interleave,
        overlaps_dp=np.maximum(np.isin(x.zero, engine.overlapped_zero), x[on.OVERLAP_GRAD_REDUCE]),
        hides_cp=ones * (not engine.uses_ulysses),
        is_asynchronous=ones * (setting.profile.kind == "cuda"),
    )


def _redone_parts(engine: Engine, x: LayoutColumns) -> tuple[Array, Array, Array]:
    """1 where selective recomputation repeats each: the core, elementwise work, and the MLP."""
    modules, is_by_operation = x[on.RECOMPUTE_MODULES], engine.selective == "operations"
    core = x.partly * (modules == 0) * (not is_by_operation)
    return core, x.partly - core, x.partly * x.has(on.RECOMPUTE_MODULES, "mlp")


def _on_the_device(
    setting: Setting, engine: Engine, x: LayoutColumns, stages: Stages
) -> dict[str, Array]:
    """One rank's kernels and their launches, for a layer and a micro-batch, forward and back."""
    model, element, block = setting.model, setting.element_bytes, setting.model.layer
    flops, bandwidth = setting.profile.flops(setting.precision), setting.profile.memory_gb_s * 1e9
    tokens, hidden, weights_each = x.mbs * model.seq / x.cp, model.hidden, layer_weights(model, x)
    core_again, elementwise_again, mlp_again = _redone_parts(engine, x)
    is_frozen = setting.trained_share < 1
    passes = 3 + x.redone(model.layers)  # a backward is two
    attention_passes = passes + core_again
    matmul_passes = passes - is_frozen + (engine.selective == "operations") * x.partly / 2
    matmul_passes += mlp_again * block.kept_mlp_units * hidden / block.active_weights
    linear_s = 2 * matmul_passes * tokens * block.active_weights / x.mp / flops
    widths = block.active_weights / hidden  # of the matrices, whose other side is the hidden size
    operands = weights_each + tokens * (2 * hidden * block.matmul_pairs + widths / x.mp)
    # Each mp rank has its own tokens for whole experts.
    operands -= tokens * 2 * hidden * block.routed_copies * (1 - x.etp / x.mp)

    attention_flops = 4 * tokens * model.seq * block.q_size / x.mp
    scores = 0 if setting.has_flash else tokens * model.seq * block.heads / x.mp
    # A causal kernel skips half the scores, and computes the rest again in its backward.
    unmasked_flops = attention_flops * model.attended / (1 if model.is_vit else 2)
    flash_flops = unmasked_flops * (attention_passes + 0.5) * setting.has_flash
    has_cudnn = engine.has_cudnn_attention and setting.profile.fp8_gain > 1
    plain_flops = attention_flops * attention_passes * (not setting.has_flash)

    is_fused = np.maximum(x[on.COMPILE], x[on.SWITCHES_BY_NAME["liger"]])
    trip_s = (passes + elementwise_again / 2) * tokens * element / bandwidth
    trips = (_HEAD_TRIPS * hidden + _MLP_TRIPS * block.mlp_units) / x.mp
    trips += hidden * _STREAM_TRIPS / x.stream_split
    eager_trips = engine.is_eager * (1 - is_fused) * _EAGER_TRIPS * trips
    routed = block.routed_copies * (1 if engine.is_built_in else x.etp / x.stream_split)
    routing = np.where(x[on.PERMUTE_FUSION], _FUSED, 1)
    is_grouped = x[on.GROUPED_GEMM] if engine.has_moe_switches else not engine.is_built_in
    kernels = 1 + (block.routers + (1 - is_grouped) * block.experts / x.ep) * _MLP_KERNEL_SHARE
    # DeepSpeed runs Python for each parameter: to reduce it, and under ZeRO 3 to fetch it too.
    hooks = engine.is_built_in * np.select([x.zero == 2, x.zero == 3], [1.0, 2 * passes])

    predicted = x.mbs if model.is_vit else tokens
    logit_bytes = np.where(np.maximum(is_fused, x[on.FUSED_LOSS]), _FUSED, 1) * engine.logit_bytes
    head_flops = FLOPS_A_WEIGHT * (1 - is_frozen / 3) * predicted * stages.vocabulary_weights
    summed_bytes = setting.trained_share * (element + 2 * engine.reduced_bytes)
    return {
        "matmul": (1 - x[on.FP8]) * linear_s + plain_flops / flops,
        "fp8": x[on.FP8] * linear_s / setting.profile.fp8_gain,
        "casts": x[on.FP8] * passes * (operands - weights_each) * _CAST_BYTES / 2 / bandwidth,
        "operands": matmul_passes * (element - x[on.FP8]) * operands / bandwidth,
        "tails": passes * kernels * _KERNEL_TAILS_S,
        "flash": flash_flops / (flops * (_CUDNN_EFFICIENCY if has_cudnn else _FLASH_EFFICIENCY)),
        "scores": attention_passes * scores * _SCORE_TRIPS * element / bandwidth,
        "elementwise": trip_s * trips,
        "eager": trip_s * (eager_trips + is_frozen * _ADAPTER_TRIPS * hidden),
        "routing": trip_s * hidden * _ROUTED_TRIPS * routed * routing,
        "accumulate": weights_each * summed_bytes / bandwidth,
        "launch": (passes + x.partly * _CORE_KERNEL_SHARE + hooks) * kernels * _LAUNCH_PASS_S,
        "routing_launch": (passes + mlp_again) * block.routers * _ROUTING_PASS_S,
        "head": head_flops / flops,  # this and the loss come once, and not in each layer
        "loss": predicted * model.vocab / x.mp * _LOGIT_TRIPS * logit_bytes / bandwidth,
    }


def _between_ranks(
    setting: Setting, engine: Engine, x: LayoutColumns, stages: Stages
) -> dict[str, Array]:
    """A micro-batch's activations that travel: over mp, cp and ep in a layer, and over pp."""
    model, element, block = setting.model, setting.element_bytes, setting.model.layer
    tokens, links, redone = x.mbs * model.seq / x.cp, Links(setting), x.redone(model.layers)
    core_again, _, mlp_again = _redone_parts(engine, x)
    stream_bytes, ones = tokens * model.hidden * element, np.ones_like(x.mp)
    # An all-reduce is two halves. Sequence parallelism gathers each block's input once more.
    # A layer has four all-reduces (Shoeybi et al. 2019), and two more when it is recomputed.
    mp_halves = 8 + 4 * redone + 2 * x.sequence_parallel
    mp_calls = (x.mp > 1) * np.where(x.sequence_parallel, mp_halves, mp_halves / 2)
    mp_half_s = links.ring(stream_bytes, x.mp, ones)

    kv_bytes = 2 * tokens * x.cp * element * np.maximum(block.kv_size / x.mp, block.head_size)
    cp_s = (3 + redone + core_again) * links.ring(kv_bytes, x.cp, x.mp)
    if engine.uses_ulysses:
        traded_bytes = 2 * tokens * element * (block.q_size + block.kv_size) / x.mp
        cp_s = (2 + redone) * links.all_to_all(traded_bytes, x.cp, x.mp, calls=4)

    # Under sequence parallelism Megatron's mp ranks each send their own tokens.
    own_bytes = stream_bytes / (1 if engine.is_built_in else x.stream_split)
    routed_bytes = block.routed_copies * own_bytes
    ep_s = links.all_to_all(routed_bytes, x.ep, x.etp)
    if not engine.is_built_in:  # the ranks that split an expert then gather its tokens
        ep_s += links.ring(routed_bytes * x.etp, x.etp, ones, block.routers > 0)
        mp_halves = mp_halves * (1 - block.routers / 2)
    if engine.has_moe_switches and block.routers:
        group = x.ep * x.etp
        gathered = block.routers * links.ring(own_bytes * group, group, ones)
        flex = links.dispatch(own_bytes * (1 - x[on.FP8] / 4), block.routed_copies, group, ones)
        ep_s = np.choose(x[on.DISPATCHER].astype(int), [gathered, ep_s, flex])

    sent_bytes = stream_bytes / np.maximum(x.stream_split, np.where(x.scatter_gather, x.mp, 1))
    regathered = x.scatter_gather * (1 - x.sequence_parallel) * mp_half_s
    crosses_nodes = np.where(x.mp * x.replicas * x.pp > links.linked, 1.0 * (x.pp > 1), 0)
    hops = np.where(x.pp > 1, x.interleave, 0)
    tied_bytes = model.is_tied * (x.pp > 1) * stages.vocabulary_weights * engine.reduced_bytes
    lockstep_s = stages.layers.max(axis=0) * (x.mp > 1) * x.mp * engine.lockstep_s
    return {
        "collective_launch": mp_calls * _LAUNCH_COLLECTIVE_S,
        "mp": (mp_halves + x.partition_activations) * mp_half_s,
        "cp": cp_s,
        "ep": 2 * (2 + redone + mlp_again) * ep_s,
        "pp": 2 * hops * (links.hop(sent_bytes, crosses_nodes) + regathered),
        "hop": hops * _HOP_S,
        "lockstep": crosses_nodes * lockstep_s,
        "tied": links.hop(tied_bytes, crosses_nodes) * (tied_bytes > 0),  # once in a step
    }


def _over_replicas(
    setting: Setting, engine: Engine, x: LayoutColumns, stages: Stages
) -> dict[str, Array]:
    """Gradients, weights and the optimizer, for a step. ZeRO's traffic is for a micro-batch."""
    links, trained, shards = Links(setting), setting.trained_share, shard_group(setting, x)
    weights, expert_weights = stages.weights.max(axis=0), stages.spread_weights.max(axis=0)
    dense_weights, buckets = weights - expert_weights, 1 + stages.layers.max(axis=0)
    expert_shards = np.maximum(1, x.expert_replicas * shards / x.replicas)
    shard = dense_weights / shards + expert_weights / expert_shards

    def over_shards(bytes_each: float) -> Array:
        """A reduce-scatter or all-gather of `bytes_each` a weight, among those that shard it."""
        experts = links.ring(expert_weights * bytes_each, expert_shards, x.etp * x.ep, x.ep > 1)
        return links.ring(dense_weights * bytes_each, shards, x.mp, buckets) + experts

    reduced_bytes = trained * engine.reduced_bytes
    reduce_half, gather = over_shards(reduced_bytes), over_shards(setting.element_bytes)
    across_groups = 2 * links.ring(shard * reduced_bytes, x.replicas / shards, x.mp * shards)
    updated = trained * np.where(x.zero > 0, shard, weights)
    update_s = _UPDATE_BYTES / (setting.profile.memory_gb_s * 1e9)
    return {
        "zero": (x.zero == 2) * engine.reduce_halves * reduce_half
        + (x.zero == 3) * (reduce_half + 2 * gather)
        + across_groups,
        "dp": (x.zero < 2) * reduce_half * np.where(x.zero == 1, engine.reduce_halves, 2),
        "gather": ((x.zero == 1) * trained + (x.zero == 2)) * gather,
        "optimizer": updated * np.where(x[on.OFFLOAD], 1 / _HOST_UPDATES, update_s),
    }
