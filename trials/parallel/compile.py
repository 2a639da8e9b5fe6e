"""`torch.compile` of each layer, as in torchtitan. All of a rank's layers share one graph."""

from functools import partial

import torch
from deepspeed.utils import set_z3_leaf_module
from torch import Tensor

from trials.config import ConfigError
from trials.models.transformer import Block


def compile_block(block: Block) -> None:
    """In place, so that parameters keep their names and a checkpoint loads with or without it."""
    # ZeRO 3 then gathers the whole layer at once, and puts no hooks inside it.
    set_z3_leaf_module(block, True)
    # With `fullgraph`, a graph break or too many recompilations is an error, not eager code.
    compiled = torch.compile(_forward, fullgraph=True, dynamic=False)
    vars(block)["forward"] = partial(compiled, block)


def _forward(block: Block, x_BLD: Tensor, seed: int) -> Tensor:
    if not torch.compiler.is_compiling():
        raise ConfigError(
            f"--compile: torch {torch.__version__} would run the layers uncompiled. Unset "
            "TORCHDYNAMO_DISABLE, TORCH_COMPILE_DISABLE and TORCHDYNAMO_SUPPRESS_ERRORS. "
            "On CPU, it also needs a torch that compiles while memory is counted, such as 2.13."
        )
    # Only dropout reads the seed, and each new one would compile again.
    return Block.forward(block, x_BLD, seed=0)
