"""The memory model beside the built-in trainer's measured peaks, on four CPU ranks.

Shapes, precisions and layouts are drawn at random. Targets: 5% at the median and 10% at worst.
"""

import argparse
import random
import statistics
import sys
from itertools import cycle, islice

from _trials import cpu_ranks, tiny_spec

from tuner.adapters.builtin.trainer import BuiltinTrainer
from tuner.adapters.registry import problem_of
from tuner.cost.cases import setting_of_spec
from tuner.cost.plan import Plan
from tuner.knobs.layout import Layout
from tuner.space.enumeration import enumerate_layouts
from tuner.spec.profile import profiles
from tuner.spec.schema import Spec

RANKS, MEDIAN, WORST = 4, 0.05, 0.10


FAMILIES = {
    "gpt": {},
    "llama": {"arch": "llama", "kv_heads": 2, "dropout": 0},
    "moe": {"arch": "llama", "kv_heads": 2, "dropout": 0, "experts": 4, "ffn": 256},
    "vit": {"arch": "vit", "image": 32, "patch": 4, "vocab": 100},
}


def draw(rng: random.Random, family: str) -> tuple[Spec, Layout]:
    model = {
        "layers": rng.choice([4, 5, 6, 8]),
        "hidden": rng.choice([64, 128, 256]),
        "heads": rng.choice([4, 8]),
        "vocab": rng.choice([256, 1000, 4096]),
        "seq": rng.choice([32, 64, 128]),
        "dropout": rng.choice([0, 0.1]),
    }
    splits = {"sequence_parallel": [False, True], "cp": [1, 2, 4]}
    spec = tiny_spec(
        model=model | FAMILIES[family],
        precision=rng.choice(["fp32", "fp32", "bf16"]),
        knobs={"interleave": [1, 2], "recompute_layers": [1, 2]}
        | (splits if family != "gpt" else {}),
        trial={"steps": 1, "max_steps": 1, "shorten": False},
    )
    layouts = enumerate_layouts(problem_of(spec, RANKS, RANKS))
    recompute = rng.choice(["none", "selective", "full"])  # or `full` would crowd out the rest
    return spec, rng.choice([layout for layout in layouts if layout.recompute == recompute])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--family", choices=FAMILIES, nargs="+", default=["gpt"], help="in turn")
    args = parser.parse_args()
    rng, errors = random.Random(args.seed), []
    with cpu_ranks(RANKS, BuiltinTrainer()) as measure:
        for family in islice(cycle(args.family), args.layouts):
            spec, layout = draw(rng, family)
            setting = setting_of_spec(spec, profiles()["cpu"], RANKS)
            plan = Plan.of(problem_of(spec, RANKS, RANKS), setting, [layout])
            peak_mib = measure(spec, layout).mem_alloc_mib
            error = plan.forecast.tensors.total[0] / peak_mib - 1
            errors.append(abs(error))
            shape = spec.model.model_dump(exclude_defaults=True)
            print(f"{error:+6.1%} of {peak_mib:6.1f} MiB  {layout}; {spec.precision} {shape}")
    median = statistics.median(errors)
    print(f"median {median:.1%}, worst {max(errors):.1%}; targets {MEDIAN:.0%} and {WORST:.0%}")
    return int(median > MEDIAN or max(errors) > WORST)


if __name__ == "__main__":
    sys.exit(main())
