"""How often a study crowns the right layout, in 1,000 simulated studies with known answers.

scripts/bench winners [FIRST_SEED]
"""

import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.support.simulated import TROUBLES, score

EACH = 100
SCENARIOS = {"none": (), **{trouble: (trouble,) for trouble in TROUBLES}, "all at once": TROUBLES}


def row(name, scores):
    """Prints it. Returns the shares of right winners, suspected layouts and covering intervals."""
    right = statistics.fmean(each.regret <= 0.02 and not each.is_wrong for each in scores)
    silent = sum(each.regret > 0.02 and not each.is_warned for each in scores)
    suspected = sum(each.suspected for each in scores) / sum(each.honest for each in scores)
    covered = statistics.fmean(hit for each in scores for hit in each.covered)
    print(
        f"{name:16}{right:10.1%}{silent:10}{sum(each.is_wrong for each in scores):12}"
        f"{suspected:11.2%}{covered:9.1%}{statistics.fmean(x.is_warned for x in scores):8.0%}"
        f"{statistics.fmean(each.launches for each in scores):10.1f}",
        flush=True,
    )
    return right, suspected, covered


def main():
    first, everything, coverages = int(sys.argv[1]) if sys.argv[1:] else 0, [], []
    print("trouble          within 2%  unwarned  wrong loss  suspected  covered  warned  launches")
    with ProcessPoolExecutor() as pool:
        for place, (name, troubles) in enumerate(SCENARIOS.items()):
            seeds = range(first + place * EACH, first + (place + 1) * EACH)
            scores = list(pool.map(partial(score, troubles=troubles), seeds, chunksize=10))
            coverages.append(row(name, scores)[2])
            everything += scores
    right, suspected, _ = row("every study", everything)
    is_sound = not any(each.is_wrong for each in everything) and suspected < 0.01
    sys.exit(0 if right >= 0.98 and is_sound and min(coverages) >= 0.9 else 1)


if __name__ == "__main__":
    main()
