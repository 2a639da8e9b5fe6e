"""A rehearsal: this process as one rank of a job whose other ranks do not exist.

Under torch's fake process group, tensors and kernels are real and collectives send nothing. The
rank's memory is that of the real job. Its losses and norms mean nothing.
"""

import torch
import torch.distributed as dist

from trials.config import ConfigError
from trials.parallel.grid import Axis
from trials.rendezvous import Place


def join_alone(place: Place, device: torch.device) -> None:
    # Importing this registers the backend.
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=place.rank, world_size=place.world_size)
    assert dist.group.WORLD is not None
    world = Axis(tuple(range(place.world_size)), place.rank, dist.group.WORLD)
    if not _fills_outputs(world, device):
        raise ConfigError(
            f"the fake process group of torch {torch.__version__} leaves its outputs unwritten, "
            "so it cannot rehearse. Upgrade torch; 2.13 can"
        )


def _fills_outputs(world: Axis, device: torch.device) -> bool:
    """Unless collectives copy their input, ZeRO and experts compute on uninitialised memory."""
    marks = torch.full((world.size,), 1.25, device=device)  # no value that stale memory would hold
    outputs = (world.gather(marks[:1]), world.sum_and_slice_along(marks, 0), world.exchange(marks))
    return all(bool((output == marks[0]).all()) for output in outputs)
