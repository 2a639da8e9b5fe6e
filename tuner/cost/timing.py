"""Step time, from the work and a few physical constants.

The pipeline follows Narayanan et al. 2021, section 2.2, with stages that may differ: the slowest
sets the pace, and the others add once, as the bubble, which interleaving divides.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tuner.cost.arrays import Array, Parts
from tuner.cost.work import Work

Scale = float | Array
# Assumed: the share of traffic that can hide behind compute. It still takes some of the device,
# and its last part has no cover.
_CP_OVERLAP, _DP_OVERLAP, _MP_OVERLAP, _EP_OVERLAP = 0.7, 0.85, 0.8, 0.7
_BACKWARD_SHARE = 2 / 3  # two of three passes; only then are there gradients to reduce


class Scales(NamedTuple):
    """The fitted factors: what each kind of work really costs, over what `Work` counts."""

    matmul: Scale = 1.0
    fp8: Scale = 1.0
    casts: Scale = 1.0
    operands: Scale = 1.0
    tails: Scale = 1.0
    flash: Scale = 1.0
    scores: Scale = 1.0
    elementwise: Scale = 1.0
    eager: Scale = 1.0
    routing: Scale = 1.0
    accumulate: Scale = 1.0
    loss: Scale = 1.0
    launch: Scale = 1.0
    routing_launch: Scale = 1.0
    collective_launch: Scale = 1.0
    link: Scale = 1.0
    network: Scale = 1.0
    latency: Scale = 1.0
    dispatch: Scale = 1.0  # to the experts, beyond the link's own cost
    transfer: Scale = 1.0  # between stages, beyond the link's own cost
    hop: Scale = 1.0
    lockstep: Scale = 1.0  # stages on different nodes waiting for one another's hosts
    reduce: Scale = 1.0  # over dp, beyond the link's own cost
    optimizer: Scale = 1.0


@dataclass(frozen=True)
class Timing(Parts):
    """The seconds of a step on the slowest stage, by kind of work."""

    matmul: Array
    attention: Array
    elementwise: Array
    launch: Array  # the device waits for the host
    last_stage: Array
    mp: Array
    cp: Array
    ep: Array
    pp: Array
    dp: Array
    bubble: Array
    optimizer: Array


def timing(w: Work, c: Scales) -> Timing:
    """Adds up a step's seconds from the work `w`, scaled by the constants `c`."""

    def traffic(rows: Array) -> Array:
        """Scales and adds the three rows of seconds: inside a node, across nodes, and latency."""
        seconds: Array = c.link * rows[0] + c.network * rows[1] + c.latency * rows[2]
        return seconds

    def waiting(busy_s: Array, beside_s: Array, overlaps: Array) -> Array:
        """The seconds that `beside_s` adds to `busy_s`, if the share `overlaps` can overlap it."""
        if not overlaps.any():
            return beside_s
        return beside_s + overlaps * (_longer(busy_s, beside_s) - busy_s - beside_s)

    matmul = c.matmul * w.matmul_s + c.operands * w.operands_s + c.tails * w.tails_s
    matmul = matmul + c.matmul * c.fp8 * w.fp8_s + c.casts * w.casts_s
    attention = c.flash * w.flash_s + c.scores * w.scores_s
    elementwise = c.elementwise * w.elementwise_s + c.accumulate * w.accumulate_s
    elementwise = elementwise + c.eager * w.eager_s + c.routing * w.routing_s
    mp = waiting(matmul, traffic(w.mp_s), _MP_OVERLAP * w.overlaps_mp)
    cp = waiting(attention, traffic(w.cp_s), _CP_OVERLAP * w.hides_cp * w.is_asynchronous)
    ep = waiting(matmul + attention, c.dispatch * traffic(w.ep_s), _EP_OVERLAP * w.overlaps_ep)
    busy = matmul + attention + elementwise + mp + cp + ep
    host = c.launch * w.launch_s + c.collective_launch * w.collective_launch_s
    launch = waiting(busy, host + c.routing_launch * w.routing_launch_s, w.is_asynchronous)
    layer = busy + launch

    head = c.matmul * w.head_s + c.loss * w.loss_s
    is_last_slowest = w.last_layers * layer + head >= w.most_layers * layer
    layers = np.where(is_last_slowest, w.last_layers, w.most_layers)
    compute = layers * layer + is_last_slowest * head
    transfers = c.transfer * traffic(w.pp_s) + c.hop * w.hop_s
    pp = transfers + waiting(compute + transfers, c.lockstep * w.lockstep_s, w.is_asynchronous)
    other_stages = w.layers * layer + head - compute + (w.pp - 1) * transfers

    hidden = _DP_OVERLAP * w.overlaps_dp * w.is_asynchronous
    dp = w.micro_batches * waiting(compute, c.reduce * traffic(w.zero_s), hidden)
    dp = dp + waiting(compute * _BACKWARD_SHARE, c.reduce * traffic(w.dp_s), hidden)
    gather = c.reduce * traffic(w.gather_s)
    dp = dp + waiting(compute * (1 - _BACKWARD_SHARE), gather, _DP_OVERLAP * w.overlaps_gather)
    passes = w.micro_batches * layers
    return Timing(
        matmul=passes * matmul,
        attention=passes * attention,
        elementwise=passes * elementwise,
        launch=passes * launch,
        last_stage=w.micro_batches * is_last_slowest * head,
        mp=passes * mp,
        cp=passes * cp,
        ep=passes * ep,
        pp=w.micro_batches * pp + traffic(w.tied_s),
        dp=dp,
        bubble=other_stages * w.bubble_share,
        optimizer=c.optimizer * w.optimizer_s,
    )


def _longer(a: Array, b: Array) -> Array:
    """A smooth maximum: where two things take about as long, each stalls the other at times."""
    eighths = np.square(np.square(a * a)) + np.square(np.square(b * b))
    longer: Array = np.sqrt(np.sqrt(np.sqrt(eighths)))  # several times faster than `**`
    return longer
