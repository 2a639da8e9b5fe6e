"""A rehearsal: this process as one rank of a job whose other ranks do not exist.

Under torch's fake process group, tensors and kernels are real and collectives send nothing. The
rank's memory is that of the real job. Its losses and norms mean nothing.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trials.rendezvous import Place

_KERNELS = torch.library.Library("c10d", "IMPL")


def join_alone(place: Place) -> None:
    # Importing this registers the backend.
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=place.rank, world_size=place.world_size)
    if torch.__version__ < "2.13":
        _fill(torch.ops.c10d._reduce_scatter_base_.default)
        _fill(torch.ops.c10d.alltoall_base_.default)


def _fill(collective: Any) -> None:
    """Copies the input to the output, or ZeRO and experts would compute on stale memory."""

    def kernel(keys: Any, output: Tensor, source: Tensor, *rest: Any) -> Any:
        # Experts receive the counts that they sent, so no output is larger than its input.
        output.data.view(-1).copy_(source.data.view(-1)[: output.numel()])
        below = keys.remove(torch.DispatchKey.BackendSelect)
        return collective.redispatch(below, output, source, *rest)

    _KERNELS.impl(collective, kernel, "BackendSelect", with_keyset=True)
