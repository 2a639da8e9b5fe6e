"""One rank's part of the model: its pipeline chunks, split over mp."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from trials.config import Config
from trials.data.batches import MicroBatch
from trials.models.experts import Experts, Mixture
from trials.models.transformer import Block, Embeddings, Head
from trials.models.weights import TIED_WEIGHT, Split, initialise
from trials.parallel.compile import compile_block
from trials.parallel.context import split_context
from trials.parallel.experts import SpreadExperts, hide_experts
from trials.parallel.grid import Grid
from trials.parallel.recompute import recompute_fully, recompute_selectively
from trials.parallel.tensor import SplitModule, split_block, sum_partial_gradients
from trials.parallel.tied import TiedCopy
from trials.parallel.transfers import join_sequence, split_sequence
from trials.parallel.vocabulary import split_embeddings, split_head


def chunk_layers(layers: int, stages: int, interleave: int) -> list[range]:
    """The layers of each chunk. Chunk c runs on stage c % stages.

    Spare layers go to the later stages, which hold fewer activations, but not to the last,
    which also computes the logits.
    """
    each, spare = divmod(layers, stages)
    per_stage = [each + (stages - 1 - spare <= stage < stages - 1) for stage in range(stages)]
    sizes = [
        count // interleave + (lap < count % interleave)
        for lap in range(interleave)
        for count in per_stage
    ]
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


class Stage(nn.Module):
    """Parameters keep the names that they have in the plain model.

    They are made one module at a time, on the device. `adopt` gets each module as soon as it
    has values, so that ZeRO 3 can partition it before the next is made.
    """

    def __init__(
        self,
        config: Config,
        grid: Grid,
        device: torch.device,
        dtype: torch.dtype,
        adopt: Callable[[nn.Module], object],
    ) -> None:
        super().__init__()
        shape, layout = config.shape, config.layout
        self.config, self.grid = config, grid
        self.chunks = chunk_layers(shape.layers, layout.pp, layout.interleave)
        self.embeddings: Embeddings | None = None
        self.blocks = nn.ModuleDict()
        self.head: Head | None = None
        self.spread_experts: list[Experts] = []  # under ep, where they are no submodules
        self._by_sequence = layout.sequence_parallel and layout.mp > 1
        with torch.device("meta"):
            self._outline()
        parts = {
            "embeddings": self.embeddings,
            **{f"blocks.{layer}": block for layer, block in self.blocks.items()},
            "head": self.head,
        }
        for name, part in parts.items():
            if part is None:
                continue
            if part is self.head and self.embeddings is not None and shape.tied_embeddings:
                self.head.logits.weight = self.embeddings.tokens.weight
            self._materialise(name, part, device, dtype)
            if isinstance(part, Block):
                sum_partial_gradients(part, grid.mp, by_sequence=self._by_sequence)
                if isinstance(part.mlp, Mixture) and layout.ep > 1:
                    self.spread_experts.append(hide_experts(part.mlp))
            adopt(part)
        self.tied = self._tie_across_stages()

    @property
    def mixtures(self) -> list[Mixture]:
        return [module for module in self.blocks.modules() if isinstance(module, Mixture)]

    def forward(self, chunk: int, x: Tensor | None, batch: MicroBatch) -> Tensor:
        """Run one chunk. The first takes no `x`; the last returns the loss."""
        if x is None:
            assert self.embeddings is not None
            x = self.embeddings(batch.inputs(), batch.seed)
            x = split_sequence(self.grid.mp, x) if self._by_sequence else x
        layout, layers = self.config.layout, self.chunks[chunk]
        if layout.recompute == "full":
            over = self.grid.mp if layout.partition_activations else None
            recomputed = layers[: layout.recompute_block or len(layers)]
            for start in range(0, len(recomputed), layout.recompute_layers):
                span = recomputed[start : start + layout.recompute_layers]
                x = recompute_fully(partial(self._run_layers, span, batch.seed), x, over)
            layers = layers[len(recomputed) :]
        x = self._run_layers(layers, batch.seed, x)
        if chunk < len(self.chunks) - 1:
            return x
        assert self.head is not None
        x = join_sequence(self.grid.mp, x) if self._by_sequence else x
        loss: Tensor = self.head(x, batch.labels)
        return loss

    def _run_layers(self, layers: range, seed: int, x: Tensor) -> Tensor:
        for layer in layers:
            x = self.blocks[str(layer)](x, seed)
        return x

    def _outline(self) -> None:
        shape, mp, pp = self.config.shape, self.grid.mp, self.grid.pp
        cp, ep = self.grid.cp, self.grid.ep
        if pp.index == 0:
            self.embeddings = Embeddings(shape)
            self.embeddings.first_position = cp.index * shape.seq // cp.size
            split_embeddings(self.embeddings, shape, mp)
        for layers in self.chunks[pp.index :: pp.size]:
            for layer in layers:
                block = self.blocks[str(layer)] = Block(shape, layer)
                if isinstance(block.mlp, Mixture) and ep.size > 1:
                    block.mlp.experts = SpreadExperts(block.mlp.experts, ep)
                split_block(block, shape, mp, by_sequence=self._by_sequence)
                if self.config.layout.recompute == "selective":
                    recompute_selectively(block)
                split_context(block, shape.seq, cp)
                if self.config.layout.compile:
                    compile_block(block)
        if pp.index == pp.size - 1:
            self.head = Head(shape)
            split_head(self.head, shape, mp)

    def _materialise(
        self, prefix: str, part: nn.Module, device: torch.device, dtype: torch.dtype
    ) -> None:
        mp, is_tied = self.grid.mp, self.config.shape.tied_embeddings
        for path, module in part.named_modules(prefix=prefix):
            split_dims = module.split_dims if isinstance(module, SplitModule) else {}
            for name, outline in list(module.named_parameters(recurse=False)):
                if not outline.is_meta:
                    continue
                parameter = nn.Parameter(torch.empty(outline.shape, device=device, dtype=dtype))
                initialise(
                    parameter,
                    TIED_WEIGHT if path == "head.logits" and is_tied else f"{path}.{name}",
                    Split(split_dims[name], mp.index, mp.size) if name in split_dims else Split(),
                    layers=self.config.shape.layers,
                    seed=self.config.seed,
                )
                # DeepSpeed's mark for a parameter whose every mp shard counts in the norm.
                vars(parameter)["model_parallel"] = name in split_dims
                setattr(module, name, parameter)

    def _tie_across_stages(self) -> TiedCopy | None:
        if self.grid.ends is None:
            return None
        if self.embeddings is not None:
            return TiedCopy(self.embeddings.tokens, self.grid.ends)
        assert self.head is not None
        return TiedCopy(self.head.logits, self.grid.ends)
