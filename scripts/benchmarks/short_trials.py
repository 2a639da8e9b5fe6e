"""Steps extrapolated from short trials, beside whole ones, on two ranks with a core each.

Each layout runs whole, short, and whole again. The error is the short trial's against the mean of
the two; the spread is how far those two differ. Target: a median error of 5%.
Where the median spread is over that target, the run is too noisy to tell, and fails.
"""

import argparse
import random
import statistics
import sys

from _trials import PinnedTrainer, cpu_ranks, tiny_spec

from tuner.adapters.registry import problem_of
from tuner.space.enumeration import enumerate_layouts
from tuner.space.shortening import short_counts

RANKS, TARGET = 2, 0.05


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", type=int, default=15)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    short, whole = (tiny_spec(gbs=64, trial={"shorten": each}) for each in (True, False))
    layouts = list(filter(short_counts, enumerate_layouts(problem_of(short, RANKS, RANKS))))
    errors, spreads = [], []
    with cpu_ranks(RANKS, PinnedTrainer()) as measure:
        for layout in random.Random(args.seed).sample(layouts, args.layouts):
            before, short_s, after = (
                measure(each, layout).step_s for each in (whole, short, whole)
            )
            error = 2 * short_s / (before + after) - 1
            errors.append(abs(error))
            spreads.append(abs(before / after - 1))
            print(f"{layout!s:70} {before:.3f} {short_s:.3f} {after:.3f} s: {error:+.1%}")
    error, spread = statistics.median(errors), statistics.median(spreads)
    print(f"median error {error:.1%}, spread of repeats {spread:.1%}; target {TARGET:.0%}")
    if spread > TARGET:
        print("too noisy to tell: repeats differ by more than the target")
    return int(max(error, spread) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
