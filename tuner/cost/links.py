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
        profile = self.setting.profile
        local = np.clip(np.floor(self.linked / stride), 1, ranks)
        nodes = np.ceil(ranks / local)
        # The group's ranks on a node share the crossing, each through its own port.
        inside = whole_bytes * (local - 1) / local / (profile.link_gb_s * 1e9)
        across = whole_bytes * (nodes - 1) / nodes / local / (profile.network_gb_s * 1e9)
        # Each step of a ring waits for its slowest hop.
        hop_us = np.where(nodes > 1, profile.network_latency_us, profile.link_latency_us)
        latency_us = np.minimum(ranks - 1, _LONGEST_RING) * hop_us
        return np.array([inside, across, calls * latency_us * 1e-6])

    def all_to_all(self, own_bytes: Array, ranks: Array, stride: Array, calls: int = 1) -> Array:
        """An all-to-all. Each rank sends each other an equal share, so crossings are not pooled.

        `own_bytes` is what one rank holds over all `calls`. The `ranks` lie `stride` apart.
        """
        profile = self.setting.profile
        local = np.clip(np.floor(self.linked / stride), 1, ranks)
        inside = own_bytes * (local - 1) / ranks / (profile.link_gb_s * 1e9)
        across = own_bytes * (ranks - local) / ranks / (profile.network_gb_s * 1e9)
        hop_us = np.where(ranks > local, profile.network_latency_us, profile.link_latency_us)
        return np.array([inside, across, calls * (ranks - 1) * hop_us * 1e-6])

    def dispatch(self, token_bytes: Array, copies: float, ranks: Array, stride: Array) -> Array:
        """DeepEP's all-to-all: a token crosses once to each node that has one of its experts."""
        nodes = np.ceil(ranks / np.clip(np.floor(self.linked / stride), 1, ranks))
        inside, across, _ = self.all_to_all(token_bytes * copies, ranks, stride)
        reached = nodes * (1 - (1 - 1 / nodes) ** max(copies, 1))
        profile = self.setting.profile
        hop_us = np.where(nodes > 1, profile.network_latency_us, profile.link_latency_us)
        return np.array([inside, across * reached / max(copies, 1), (ranks > 1) * hop_us * 1e-6])

    def hop(self, sent_bytes: Array, crosses_nodes: Array) -> Array:
        """A point-to-point transfer between two stages. `crosses_nodes` is 0 or 1."""
        profile = self.setting.profile
        inside = (1 - crosses_nodes) * sent_bytes / (profile.link_gb_s * 1e9)
        across = crosses_nodes * sent_bytes / (profile.network_gb_s * 1e9)
        latency_us = np.where(crosses_nodes, profile.network_latency_us, profile.link_latency_us)
        return np.array([inside, across, latency_us * 1e-6])
