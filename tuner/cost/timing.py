"""Step time, from the work and a few physical constants.

The pipeline follows Narayanan et al. 2021, section 2.2, with stages that may differ: the slowest
sets the pace, and the others add once, as the bubble, which interleaving divides.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from tuner.cost.arrays import Array, LayoutColumns, Parts
from tuner.cost.work import Work
from tuner.knobs import switches as on

# Assumed: the share of traffic that can hide behind compute. It still takes some of the device,
# and its last part has no cover.
_CP_OVERLAP, _DP_OVERLAP, _MP_OVERLAP, _EP_OVERLAP = 0.7, 0.85, 0.8, 0.7
_BACKWARD_SHARE = 2 / 3  # two of three passes; only then are there gradients to reduce
# The scales are the fitted factors: what each kind of work really costs, over what `Work` counts.
# Each has the assumed standard deviation of its logarithm here. Rates of the device are known best;
# the network and the host depend on the site and on the trainer's code.
SPREADS = {
    "matmul": 0.07,
    "fp8": 0.15,  # on top of matmul
    "casts": 0.5,
    "operands": 0.25,  # reading and writing them, which is what makes a small matmul slow
    "tails": 0.3,
    "flash": 0.2,
    "scores": 0.2,
    "elementwise": 0.25,
    "eager": 0.5,
    "routing": 0.5,
    "accumulate": 0.3,
    "loss": 0.3,
    "launch": 0.25,
    "routing_launch": 0.5,
    "collective_launch": 0.3,
    "link": 0.3,
    "network": 0.6,
    "latency": 0.5,
    "dispatch": 0.5,  # to the experts, beyond the link's own cost
    "transfer": 0.4,  # between stages, beyond the link's own cost
    "hop": 0.45,
    "lockstep": 0.8,  # stages on different nodes waiting for one another's hosts
    "reduce": 0.3,  # over dp, beyond the link's own cost
    "optimizer": 0.4,
}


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


def timing(x: LayoutColumns, w: Work, scales: Array) -> Timing:
    """Adds up a step's seconds from the work `w`. `scales` has a row for each of `SPREADS`."""
    c: dict[str, Array] = dict(zip(SPREADS, scales, strict=True))

    def scaled(*kinds: str) -> Array:
        """The sum of these kinds of work, each times the scale of its name."""
        return reduce(np.add, (c[kind] * w.seconds[kind] for kind in kinds))

    def traffic(kind: str) -> Array:
        """Scales and adds its three rows of seconds: inside a node, across nodes, and latency."""
        inside, across, latency = w.seconds[kind]
        seconds: Array = c["link"] * inside + c["network"] * across + c["latency"] * latency
        return seconds

    def waiting(busy_s: Array, beside_s: Array, overlaps: Array) -> Array:
        """The seconds that `beside_s` adds to `busy_s`, if the share `overlaps` can overlap it."""
        if not overlaps.any():
            return beside_s
        return beside_s + overlaps * (_longer(busy_s, beside_s) - busy_s - beside_s)

    matmul = scaled("matmul", "operands", "tails", "casts") + c["matmul"] * scaled("fp8")
    attention = scaled("flash", "scores")
    elementwise = scaled("elementwise", "accumulate", "eager", "routing")
    mp = waiting(matmul, traffic("mp"), _MP_OVERLAP * x[on.TP_OVERLAP])
    cp = waiting(attention, traffic("cp"), _CP_OVERLAP * w.hides_cp * w.is_asynchronous)
    ep = waiting(matmul + attention, c["dispatch"] * traffic("ep"), _EP_OVERLAP * x[on.EP_OVERLAP])
    busy = matmul + attention + elementwise + mp + cp + ep
    host = scaled("launch", "collective_launch", "routing_launch")
    launch = waiting(busy, host, w.is_asynchronous)
    layer = busy + launch

    head = c["matmul"] * w.seconds["head"] + scaled("loss")
    is_last_slowest = w.last_layers * layer + head >= w.most_layers * layer
    layers = np.where(is_last_slowest, w.last_layers, w.most_layers)
    compute = layers * layer + is_last_slowest * head
    transfers = c["transfer"] * traffic("pp") + scaled("hop")
    pp = transfers + waiting(compute + transfers, scaled("lockstep"), w.is_asynchronous)
    other_stages = w.layers * layer + head - compute + (x.pp - 1) * transfers

    hidden = _DP_OVERLAP * w.overlaps_dp * w.is_asynchronous
    dp = x.micro_batches * waiting(compute, c["reduce"] * traffic("zero"), hidden)
    dp = dp + waiting(compute * _BACKWARD_SHARE, c["reduce"] * traffic("dp"), hidden)
    gather, hidden = c["reduce"] * traffic("gather"), _DP_OVERLAP * x[on.OVERLAP_PARAM_GATHER]
    dp = dp + waiting(compute * (1 - _BACKWARD_SHARE), gather, hidden)
    passes = x.micro_batches * layers
    return Timing(
        matmul=passes * matmul,
        attention=passes * attention,
        elementwise=passes * elementwise,
        launch=passes * launch,
        last_stage=x.micro_batches * is_last_slowest * head,
        mp=passes * mp,
        cp=passes * cp,
        ep=passes * ep,
        pp=x.micro_batches * pp + traffic("tied"),
        dp=dp,
        bubble=other_stages * w.bubble_share,
        optimizer=scaled("optimizer"),
    )


def _longer(a: Array, b: Array) -> Array:
    """A smooth maximum: where two things take about as long, each stalls the other at times."""
    eighths = np.square(np.square(a * a)) + np.square(np.square(b * b))
    longer: Array = np.sqrt(np.sqrt(np.sqrt(eighths)))  # several times faster than `**`
    return longer
