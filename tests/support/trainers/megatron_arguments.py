"""Stands in for megatron/training/arguments.py, which needs a GPU's libraries to import."""

import argparse
import os

SIZES = ("tensor-model-parallel-size", "pipeline-model-parallel-size", "micro-batch-size")


def parse_args(defaults=None):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in (*SIZES, "num-layers"):
        parser.add_argument(f"--{name}", type=int, default=1)
    parser.add_argument("--save")
    parser.set_defaults(**defaults or {})
    return parser.parse_known_args()[0]


def validate_args(args):
    assert not args.save, "it would save"
    most = int(os.environ.get("MOST_PP", "8"))
    assert args.pipeline_model_parallel_size <= most, f"this fork has {most} stages at most"
    assert int(os.environ["WORLD_SIZE"]) % args.tensor_model_parallel_size == 0, "too few ranks"
