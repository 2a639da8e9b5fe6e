"""What a step asks of a device, its links and its host, in seconds at the profile's rates.

Matrix work follows Narayanan et al. 2021, "Efficient Large-Scale Language Model Training on GPU
Clusters" (appendix), and mp traffic its section 3.2. Ring collectives follow Thakur et al. 2005,
"Optimization of Collective Communication Operations in MPICH", and ZeRO's traffic Rajbhandari
et al. 2020, "ZeRO", section 7. Counts of bytes and launches are rough, and `timing.Scales`
corrects each.

The profile is the hardware's rates and latencies. `x` holds the knobs of many layouts as columns.
"""

from dataclasses import dataclass

import numpy as np

from tuner.cost.arrays import Array, Columns, LayoutColumns, Mask
from tuner.cost.cases import Setting
from tuner.cost.engines import engine_of
from tuner.cost.stages import Stages, layer_weights
from tuner.spec.blocks import FLOPS_A_WEIGHT

# Assumed orders of magnitude. `timing.Scales` has a fitted factor for each.
_LAUNCH_PASS_S = 0.7e-3  # the host's time to launch one pass through a layer
_LAUNCH_COLLECTIVE_S = 0.1e-3
_KERNEL_TAILS_S = 0.1e-3  # a pass's kernels each start and end with the device part idle
_HOP_S = 1e-3  # the host's time to hand a micro-batch on and its gradient back
_MLP_KERNEL_SHARE = 1 / 3  # of a layer's kernels; each of a rank's experts repeats them
_CORE_KERNEL_SHARE = 1 / 4  # the attention core's, which selective recomputation repeats
# How often a pass reads or writes each element: rough counts over unfused kernels.
_STREAM_TRIPS, _HEAD_TRIPS, _MLP_TRIPS = 10, 6, 3
_ROUTED_TRIPS, _SCORE_TRIPS, _LOGIT_TRIPS = 4, 6, 5
_UPDATE_BYTES = 40  # that Adam moves for a parameter, with its clipping and casts; assumed
_FLASH_EFFICIENCY = 0.55  # of a large matmul's rate; Dao 2023, "FlashAttention-2"


@dataclass(frozen=True)
class Work(Columns):
    """The seconds of each kind of work at the profile's rates, before `timing.Scales` applies.

    Traffic has three rows of seconds: for bytes inside a node, bytes across nodes, and latency.
    """

    # For one layer and one micro-batch, forward and backward.
    matmul_s: Array
    operands_s: Array  # reading and writing them, which is what makes a small matmul slow
    tails_s: Array
    flash_s: Array
    scores_s: Array
    elementwise_s: Array
    accumulate_s: Array
    launch_s: Array
    collective_launch_s: Array
    mp_s: Array
    cp_s: Array
    ep_s: Array
    # For one micro-batch.
    head_s: Array
    loss_s: Array
    pp_s: Array
    hop_s: Array
    lockstep_s: Array
    zero_s: Array
    # For the step.
    dp_s: Array
    gather_s: Array
    tied_s: Array
    optimizer_s: Array
    # How they add up.
    layers: Array
    most_layers: Array
    last_layers: Array
    pp: Array
    interleave: Array
    micro_batches: Array
    overlaps_dp: Array
    hides_cp: Array  # behind the attention
    is_asynchronous: Array  # the host runs ahead of the device


def work_of(setting: Setting, x: LayoutColumns) -> Work:
    """Counts the compute, memory traffic, communication and kernel launches of each layout."""
    model, engine, element = setting.model, engine_of(setting), setting.element_bytes
    stages = Stages.of(model, engine, x)
    flops, bandwidth = setting.profile.flops(setting.precision), setting.profile.memory_gb_s * 1e9
    tokens, hidden, ones = x.mbs * model.seq / x.cp, model.hidden, np.ones_like(x.mp)
    passes = 3 + x.full  # a backward is two
    attention_passes = passes + x.selective
    block, weights_each = model.layer, layer_weights(model, x)
    operands = 2 * hidden * block.matmul_pairs + block.matmul_width / x.mp
    kernels = 1 + (block.routers + block.experts / x.ep) * _MLP_KERNEL_SHARE
    attention_flops = 4 * tokens * model.seq * block.q_size / x.mp
    scores = 0 if setting.has_flash else tokens * model.seq * block.heads / x.mp
    # A causal kernel skips half the scores, and computes the rest again in its backward.
    unmasked_flops = attention_flops / (1 if model.is_vit else 2)
    flash_flops = unmasked_flops * (attention_passes + 0.5) * setting.has_flash
    plain_flops = attention_flops * attention_passes * (not setting.has_flash)
    inner = (_HEAD_TRIPS * hidden + _MLP_TRIPS * block.mlp_units) / x.mp
    outer = hidden * (_STREAM_TRIPS / x.stream_split + _ROUTED_TRIPS * block.routed_copies)
    elementwise = tokens * (inner + outer)
    predicted = x.mbs if model.is_vit else tokens

    stream_bytes = tokens * hidden * element
    # An all-reduce is two halves. Sequence parallelism gathers each block's input once more.
    # A layer has four all-reduces (Shoeybi et al. 2019), and two more when it is recomputed.
    mp_halves = 8 + 4 * x.full + 2 * x.sequence_parallel
    mp_calls = (x.mp > 1) * np.where(x.sequence_parallel, mp_halves, mp_halves / 2)
    kv_bytes = 2 * tokens * x.cp * element * np.maximum(block.kv_size / x.mp, block.head_size)

    # DeepSpeed runs Python for each parameter: to reduce it, and under ZeRO 3 to fetch it too.
    hooks = engine.is_built_in * np.select([x.zero == 2, x.zero == 3], [1.0, 2 * passes])

    links = _Links(setting)
    mp_half_s = links.ring(stream_bytes, x.mp, ones)
    cp_s = attention_passes * links.ring(kv_bytes, x.cp, x.mp)
    if engine.uses_ulysses:
        traded_bytes = 2 * tokens * element * (block.q_size + block.kv_size) / x.mp
        cp_s = (2 + x.full) * links.all_to_all(traded_bytes, x.cp, x.mp, calls=4)
    # Under sequence parallelism Megatron's mp ranks each send their own tokens.
    senders = 1 if engine.is_built_in else x.stream_split
    routed_bytes = block.routed_copies * stream_bytes / senders
    sent_bytes = stream_bytes / np.maximum(x.stream_split, np.where(x.scatter_gather, x.mp, 1))
    regathered = x.scatter_gather * (1 - x.sequence_parallel) * mp_half_s
    crosses_nodes = np.where(x.mp * x.replicas * x.pp > setting.gpus_per_node, 1.0 * (x.pp > 1), 0)
    hops = np.where(x.pp > 1, x.interleave, 0)

    most_layers, weights = stages.layers.max(axis=0), stages.weights.max(axis=0)
    expert_weights = stages.spread_weights.max(axis=0)
    dense_weights, buckets = weights - expert_weights, 1 + most_layers
    expert_replicas = np.maximum(1, x.replicas / x.ep)
    shard = dense_weights / x.replicas + expert_weights / expert_replicas

    def over_replicas(bytes_each: float) -> Array:
        """A reduce-scatter or all-gather of `bytes_each` a weight, among its replicas."""
        experts = links.ring(expert_weights * bytes_each, expert_replicas, x.mp * x.ep, x.ep > 1)
        return links.ring(dense_weights * bytes_each, x.replicas, x.mp, buckets) + experts

    reduce_half, gather = over_replicas(engine.reduced_bytes), over_replicas(element)
    tied_bytes = model.is_tied * (x.pp > 1) * stages.vocabulary_weights * engine.reduced_bytes
    return Work(
        matmul_s=(2 * passes * tokens * block.active_weights / x.mp + plain_flops) / flops,
        operands_s=passes * element * (weights_each + tokens * operands) / bandwidth,
        tails_s=passes * kernels * _KERNEL_TAILS_S,
        flash_s=flash_flops / (flops * _FLASH_EFFICIENCY),
        scores_s=attention_passes * scores * _SCORE_TRIPS * element / bandwidth,
        elementwise_s=passes * elementwise * element / bandwidth,
        accumulate_s=weights_each * (element + 2 * engine.reduced_bytes) / bandwidth,
        launch_s=(passes + x.selective * _CORE_KERNEL_SHARE + hooks) * kernels * _LAUNCH_PASS_S,
        collective_launch_s=mp_calls * _LAUNCH_COLLECTIVE_S,
        mp_s=mp_halves * mp_half_s + x.partition_activations * mp_half_s,
        cp_s=cp_s,
        hides_cp=ones * (not engine.uses_ulysses),
        ep_s=2 * (2 + x.full) * links.all_to_all(routed_bytes, x.ep, x.mp),
        head_s=FLOPS_A_WEIGHT * predicted * stages.vocabulary_weights / flops,
        loss_s=predicted * model.vocab / x.mp * _LOGIT_TRIPS * engine.logit_bytes / bandwidth,
        pp_s=2 * hops * (links.hop(sent_bytes, crosses_nodes) + regathered),
        hop_s=hops * _HOP_S,
        lockstep_s=crosses_nodes * most_layers * (x.mp > 1) * x.mp * engine.lockstep_s,
        zero_s=(x.zero == 2) * engine.reduce_halves * reduce_half
        + (x.zero == 3) * (reduce_half + 2 * gather),
        dp_s=(x.zero < 2) * reduce_half * np.where(x.zero == 1, engine.reduce_halves, 2),
        gather_s=((x.zero == 1) | (x.zero == 2)) * gather,
        tied_s=links.hop(tied_bytes, crosses_nodes) * (tied_bytes > 0),
        optimizer_s=np.where(x.zero > 0, shard, weights) * _UPDATE_BYTES / bandwidth,
        layers=model.layers * ones,
        most_layers=most_layers,
        last_layers=stages.layers[-1],
        pp=x.pp,
        interleave=x.interleave,
        micro_batches=x.micro_batches,
        overlaps_dp=1.0 * np.isin(x.zero, engine.overlapped_zero),
        is_asynchronous=ones * (setting.profile.kind == "cuda"),
    )


@dataclass(frozen=True)
class _Links:
    """The seconds of collectives and transfers, as the three rows of traffic in `Work`."""

    setting: Setting

    def ring(
        self, whole_bytes: Array, ranks: Array, stride: Array, calls: Array | Mask | int = 1
    ) -> Array:
        """A reduce-scatter or an all-gather among `ranks` that lie `stride` apart.

        `whole_bytes` is the unsharded size over all `calls`, whose number adds only latency.
        """
        profile = self.setting.profile
        local = np.clip(np.floor(self.setting.gpus_per_node / stride), 1, ranks)
        nodes = np.ceil(ranks / local)
        # The group's ranks on a node share the crossing, each through its own port.
        inside = whole_bytes * (local - 1) / local / (profile.link_gb_s * 1e9)
        across = whole_bytes * (nodes - 1) / nodes / local / (profile.network_gb_s * 1e9)
        # Each step of a ring waits for its slowest hop.
        hop_us = np.where(nodes > 1, profile.network_latency_us, profile.link_latency_us)
        latency_us = (ranks - 1) * hop_us
        return np.array([inside, across, calls * latency_us * 1e-6])

    def all_to_all(self, own_bytes: Array, ranks: Array, stride: Array, calls: int = 1) -> Array:
        """An all-to-all. Each rank sends each other an equal share, so crossings are not pooled.

        `own_bytes` is what one rank holds over all `calls`. The `ranks` lie `stride` apart.
        """
        profile = self.setting.profile
        local = np.clip(np.floor(self.setting.gpus_per_node / stride), 1, ranks)
        inside = own_bytes * (local - 1) / ranks / (profile.link_gb_s * 1e9)
        across = own_bytes * (ranks - local) / ranks / (profile.network_gb_s * 1e9)
        hop_us = np.where(ranks > local, profile.network_latency_us, profile.link_latency_us)
        return np.array([inside, across, calls * (ranks - 1) * hop_us * 1e-6])

    def hop(self, sent_bytes: Array, crosses_nodes: Array) -> Array:
        """A point-to-point transfer between two stages. `crosses_nodes` is 0 or 1."""
        profile = self.setting.profile
        inside = (1 - crosses_nodes) * sent_bytes / (profile.link_gb_s * 1e9)
        across = crosses_nodes * sent_bytes / (profile.network_gb_s * 1e9)
        latency_us = np.where(crosses_nodes, profile.network_latency_us, profile.link_latency_us)
        return np.array([inside, across, latency_us * 1e-6])
