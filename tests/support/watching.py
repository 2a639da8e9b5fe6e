"""Scripts as the probe would report them, without a launch."""

import argparse
import shlex

from tests.support.commands import Reading, write
from tests.support.jobs import gpu_job
from tuner.adapters.specs import load_spec
from tuner.probe.script import parsers

LENGTH = 48
LOADER = {"batch_size": 4, "num_workers": 0, "is_stream": False, "is_plain": True, "place": None}


def parser_of(**defaults):
    parser = argparse.ArgumentParser()
    for name, value in defaults.items():
        options = value if isinstance(value, dict) else {"type": int, "default": value}
        parser.add_argument(f"--{name}", **options)
    return parser


def watched(parser, words="", ranks=1, mbs=4, passes=1, named=None, env="", source=None, **facts):
    """The reading of a script with this parser, in whose first step the probe counted these."""
    write({"train.py": "import torch\n"})
    parsers.parsed.clear()
    parsers._of_argparse(parser, parser.parse_known_args(shlex.split(words)))
    seen = {"recompute": False, "compile": False, "scales_loss": False, "globals": {}}
    seen |= {"ranks": ranks, "shape": [mbs, LENGTH], "passes": passes, "calls": passes}
    seen |= {"parsed": dict(parsers.parsed), **facts}
    command = shlex.split(f"{env} torchrun --nproc-per-node {ranks} train.py {words}")
    spec = load_spec(source, command, ranks, named=named, watched=seen)
    return Reading(gpu_job(spec, ranks, "H100"))
