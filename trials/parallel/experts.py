"""Expert parallelism (Lepikhin et al. 2020, "GShard"): tokens travel to their experts' ranks."""

from functools import partial

import torch
from torch import Tensor

from trials.models.experts import Experts, Mixture
from trials.parallel.grid import Axis
from trials.parallel.transfers import paired


class SpreadExperts(Experts):
    """This rank's experts, under the numbers that they have in the whole model."""

    def __init__(self, whole: Experts, ep: Axis) -> None:
        each = len(whole) // ep.size
        super().__init__(dict(list(whole.items())[ep.index * each : (ep.index + 1) * each]))
        self._ep = ep

    def forward(self, x: Tensor, counts_E: Tensor) -> Tensor:
        ep = self._ep
        sent_RE = counts_E.view(ep.size, -1)  # by rank, and by that rank's expert
        received_RE = ep.exchange(sent_RE)
        sent, received = sent_RE.sum(1).tolist(), received_RE.sum(1).tolist()
        there = partial(ep.exchange, sent=sent, received=received)
        back = partial(ep.exchange, sent=received, received=sent)

        numbers = torch.arange(len(self), device=x.device).repeat(ep.size)
        order = numbers.repeat_interleave(received_RE.flatten(), output_size=sum(received))
        order = order.argsort(stable=True)
        y = super().forward(paired(x, there, back)[order], received_RE.sum(0))
        return paired(y[order.argsort()], back, there)


def hide_experts(mixture: Mixture) -> Experts:
    """From DeepSpeed, which would average them with the other experts of the other ranks."""
    experts = mixture.experts
    del mixture.experts
    vars(mixture)["experts"] = experts
    return experts
