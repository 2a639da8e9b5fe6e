"""One rank of `python -m trials` on stub GPUs, which ends by printing the operators that it ran.

Usage: python -m tests.support.stub_gpus.rank FAULT [the trainer's flags]
"""

import signal
import sys

import torch

from tests.support.stub_gpus.values import Values
from trials.__main__ import main
from trials.parallel.grid import Axis
from trials.report import emit, run_to_exit


class Watched(Values):
    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operators.add(func.__name__.partition(".")[0])
        return super().__torch_dispatch__(func, types, args, kwargs)


def plant(fault):
    if fault == "cpu-tensor-in-collective":
        real = Axis.gather
        Axis.gather = lambda self, share: real(self, share.cpu() if self.size > 1 else share)
    if fault == "cpu-tensor-in-model":
        real = torch.nn.functional.embedding
        torch.nn.functional.embedding = lambda tokens, weight, *rest: real(tokens, weight.cpu())


if __name__ == "__main__":
    signal.alarm(100)  # with wrong values, fp16 could skip steps without end
    plant(sys.argv.pop(1))
    with Watched() as watched:
        run_to_exit(main)
    emit("operators", names=sorted(watched.operators))
