"""One rank of the pipeline benchmark. It takes the built-in trainer's flags."""

import json
import statistics
import sys
import time
from collections.abc import Callable

import deepspeed
import torch.distributed as dist
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trials import arguments, deepspeed_config, train
from trials.data.batches import Batches
from trials.devices.base import DTYPES
from trials.engine import build_optimizer
from trials.parallel.stage import Stage
from trials.parallel.vocabulary import SplitCrossEntropy
from trials.rendezvous import Place


class Layer(nn.Module):
    def __init__(self, stage: Stage, index: int) -> None:
        super().__init__()
        self.block = stage.blocks[str(index)]

    def forward(self, x: Tensor) -> Tensor:
        return self.block(x, 0)


class Ends(nn.Module):
    """The embeddings and the head, as far as this stage has them, with their shared weight."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.embeddings, self.head = stage.embeddings, stage.head
        layer = self.embeddings.tokens if self.embeddings else self.head.logits
        self.weight = layer.weight = stage.tied.weight if stage.tied else layer.weight

    def forward(self, tokens: Tensor) -> Tensor:
        return self.embeddings(tokens, 0)

    def logits(self, x: Tensor) -> Tensor:
        return self.head.logits(self.head.norm(x).flatten(0, 1))


def pipeline_engine(ours: train.Trainer) -> Callable[[], float]:
    config, grid, where = ours.config, ours.grid, ours.device.torch_device
    layout = config.layout
    stage = Stage(config, grid, where, DTYPES[ours.precision], adopt=lambda _: None)
    loss = SplitCrossEntropy(config.shape.vocab, grid.mp)
    module = PipelineModule(
        [
            TiedLayerSpec("ends", Ends, stage),
            *(LayerSpec(Layer, stage, index) for index in range(config.shape.layers)),
            TiedLayerSpec("ends", Ends, stage, forward_fn=Ends.logits),
        ],
        topology=PipeModelDataParallelTopology(layout.pp, layout.mp, layout.dp),
        loss_fn=lambda logits, labels: loss(logits, labels.flatten()),
        partition_method="type:^Layer$",
        activation_checkpoint_interval=int(layout.recompute == "full"),
        activation_checkpoint_func=lambda run, *x: checkpoint(run, *x, use_reentrant=True),
        checkpointable_layers=["Layer"],
    )
    settings = deepspeed_config.resolve(config, ours.precision)
    settings["pipeline"] = dict.fromkeys(
        ("pipe_partitioned", "grad_partitioned"), layout.scatter_gather
    )
    optimizer = build_optimizer(module, config)
    engine = deepspeed.initialize(model=module, optimizer=optimizer, config=settings)[0]

    def step() -> float:
        batches = Batches(config, grid.dp_index, 0, where).of_step(engine.global_steps)
        return engine.train_batch((batch.inputs(), batch.labels) for batch in batches).item()

    return step


def main() -> None:
    place = Place.from_environment()
    config = arguments.parse(sys.argv[1:], place.world_size)
    ours = train.Trainer(config, *train.connect(config, place))
    contenders = [lambda: ours.step().loss, pipeline_engine(ours)]

    def timed(step: Callable[[], float]) -> float:
        ours.from_every_rank(0)  # all start together
        start = time.perf_counter()
        step()
        ours.device.synchronize()
        return max(ours.from_every_rank(time.perf_counter() - start)[0])

    first_losses = [step() for step in contenders]
    rounds = [[timed(step) for step in contenders] for _ in range(config.steps + 1)][1:]
    if place.rank == 0:
        result = {
            "first_losses": first_losses,
            "ours_s": statistics.median(pair[0] for pair in rounds),
            "theirs_s": statistics.median(pair[1] for pair in rounds),
            "ratio": statistics.median(pair[0] / pair[1] for pair in rounds),
        }
        print("RESULT", json.dumps(result), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
