"""Rehearsals' collectives. These are here to run on the oldest torch, which fills few outputs."""

from tests.cuda.test_trainer import RUN
from tests.support.ranks import flags
from tests.trials.test_parity_of_models import MODELS, SP
from tuner.command.launch import Launch, Python

COLLECTIVES = """
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

torch.use_deterministic_algorithms(True)  # new tensors then hold NaN
dist.init_process_group("gloo")
ones, world, empty = torch.ones(4, 3), dist.group.WORLD, torch.empty
dist.reduce_scatter_tensor(share := empty(2, 3), ones)
dist.reduce_scatter(listed := empty(4, 3), [ones, ones])
dist.all_to_all_single(uneven := empty(9, 3), ones, [2, 7], [2, 2])
dist.all_to_all(swapped := [empty(4, 3), empty(4, 3)], [ones, ones])
dist.all_gather_into_tensor(whole := empty(8, 3), ones.clone().requires_grad_())
dist.gather(ones, gathered := [empty(4, 3), empty(4, 3)])
dist.scatter(scattered := empty(4, 3), [ones, ones])
of_dtensor = functional.reduce_scatter_tensor(ones, "sum", 0, world)
for output in (share, listed, uneven, *swapped, whole, *gathered, scattered, of_dtensor):
    assert (output == 1).all(), output

torch.optim.SGD([ones.requires_grad_()])  # the count of tensors starts here
for _ in range(99):
    repr(ones + 1)  # as ZeRO 3 does; this sets the counter aside
"""


def test_the_probe_fills_every_output(ranks):
    probe = {"fake_group": {}, "peaks": {"device": "cpu"}}
    launch = Launch((Python(), "-c", COLLECTIVES), rank_env={"WORLD_SIZE": "2"}, probe=probe)
    ended = ranks.run(1, launch)
    assert ended.statuses == {0: 0}, ended.text


def test_the_built_in_trainer_computes_on_no_stale_memory(ranks):
    """Sequence parallelism reduce-scatters, and experts travel all-to-all."""
    settings = RUN | MODELS["moe"] | SP | {"dp": 2, "ep": 2, "device": "cpu"}
    module = (Python(), "-m", "tests.support.poisoned_rank", "--fake-process-group")
    command, alone = (*module, *flags(**settings)), {"WORLD_SIZE": "4"}
    ended = ranks.run(1, Launch(command, preload="trials.preload", rank_env=alone))
    assert ended.statuses == {0: 0}, ended.text
