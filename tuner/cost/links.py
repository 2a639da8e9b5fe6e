"""The seconds of collectives and transfers, at the profile's rates and latencies.

Rings follow Thakur et al. 2005, "Optimization of Collective Communication Operations in MPICH".
"""

from dataclasses import dataclass

import numpy as np

from tuner.cost.arrays import Array, Mask
from tuner.cost.cases import Setting

_LONGEST_RING = 127  # hops; assumed. For more ranks NCCL has algorithms with fewer steps.


@dataclass(frozen=True)
class Links:
    """Each method gives three rows of seconds: inside a node, across nodes, and latency."""

    setting: Setting

    @property
    def linked(self) -> int:
        """The GPUs that the fast links join: a node's, or an NVLink rack's."""
        return max(self.setting.gpus_per_node, self.setting.profile.link_domain or 0)

    def ring(
        self, whole_bytes: Array, ranks: Array, stride: Array, calls: Array | Mask | int = 1
    ) -> Array:
        """A reduce-scatter or an all-gather among `ranks` that lie `stride` apart.

        `whole_bytes` is the unsharded size over all `calls`, whose number adds only latency.
        """
        local = self._local(ranks, stride)
        nodes = np.ceil(ranks / local)
        # The group's ranks on a node share the crossing, each through its own port.
        inside, across = (local - 1) / local, (nodes - 1) / nodes / local
        hops: Array = np.multiply(calls, np.minimum(ranks - 1, _LONGEST_RING))
        return self._seconds(whole_bytes * inside, whole_bytes * across, hops, nodes > 1)

    def all_to_all(self, own_bytes: Array, ranks: Array, stride: Array, calls: int = 1) -> Array:
        """An all-to-all. Each rank sends each other an equal share, so crossings are not pooled.

        `own_bytes` is what one rank holds over all `calls`. The `ranks` lie `stride` apart.
        """
        local = self._local(ranks, stride)
        inside, across = own_bytes * (local - 1) / ranks, own_bytes * (ranks - local) / ranks
        return self._seconds(inside, across, calls * (ranks - 1), ranks > local)

    def dispatch(self, token_bytes: Array, copies: float, ranks: Array, stride: Array) -> Array:
        """DeepEP's all-to-all: a token crosses once to each node that has one of its experts."""
        nodes = np.ceil(ranks / self._local(ranks, stride))
        inside, across, latency = self.all_to_all(token_bytes * copies, ranks, stride)
        reached = nodes * (1 - (1 - 1 / nodes) ** max(copies, 1))
        one_hop = latency / np.maximum(1, ranks - 1)
        return np.array([inside, across * reached / max(copies, 1), one_hop])

    def hop(self, sent_bytes: Array, crosses: Array) -> Array:
        """A point-to-point transfer between two stages. `crosses` is 1 across nodes, or else 0."""
        return self._seconds((1 - crosses) * sent_bytes, crosses * sent_bytes, 1, crosses > 0)

    def _local(self, ranks: Array, stride: Array) -> Array:
        """How many of a group's ranks the fast links join."""
        return np.clip(np.floor(self.linked / stride), 1, ranks)

    def _seconds(self, inside: Array, across: Array, hops: Array | int, crosses: Mask) -> Array:
        """The rows for these bytes. Each of the `hops` waits for the group's slowest link."""
        profile = self.setting.profile
        hop_s = np.where(crosses, profile.network_latency_us, profile.link_latency_us) * 1e-6
        link, network = profile.link_gb_s * 1e9, profile.network_gb_s * 1e9
        return np.array([inside / link, across / network, hops * hop_s])
