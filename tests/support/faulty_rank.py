"""`python -m trials` with a planted fault: `faulty_rank.py FAULT FLAGS...`."""

import sys

from trials.__main__ import main
from trials.engine import Engine
from trials.parallel import pipeline
from trials.parallel.stage import Stage

root, run_layers, step = pipeline._root, Stage._run_layers, Engine.step


def without_the_last_layer(self, layers, seed, x):
    for layer in layers:
        y = run_layers(self, [layer], seed, x)
        x = x + 0 * y if layer == self.config.shape.layers - 1 else y  # DeepSpeed wants gradients
    return x


match sys.argv.pop(1):
    case "gradient scaled twice":  # by its two micro-batches
        pipeline._root = lambda output, gradient: root(output, lambda: gradient() / 2)
    case "no update":
        Engine.step = lambda self, lr: step(self, 0.0)
    case "dropped layer":
        Stage._run_layers = without_the_last_layer
main()
