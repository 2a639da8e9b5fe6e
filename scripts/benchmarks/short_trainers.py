"""`short_trials` for torchtitan, on two ranks with a core each.

Each layout runs whole, short, and whole again. The error is the short trial's against the mean of
the two; the spread is how far those two differ. Target: a median error of 5%.
Where the median spread is over that target, the run is too noisy to tell, and fails.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

from _trials import cpu_ranks

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.support.fine_tuning import write_titan_data
from tuner.adapters.base import Purpose
from tuner.adapters.registry import problem_of
from tuner.adapters.specs import load_spec
from tuner.adapters.torchtitan.trainer import Torchtitan
from tuner.command.launch import Launch
from tuner.knobs.layout import Layout
from tuner.space.enumeration import enumerate_layouts
from tuner.space.shortening import short_counts
from tuner.spec.job import Job

RANKS, TARGET = 2, 0.05
SCRIPT = Path(__file__).resolve().parents[2] / "tests/support/trainers/titan_on_cpu.py"
FLAGS = (
    "--model.hf_assets_path words --training.dataset_path corpus"
    " --training.dataset c4_test --training.seq_len 32 --training.local_batch_size 1"
    " --training.global_batch_size 32 --training.mixed_precision_param float32"
)


class Pinned(Torchtitan):
    def launch(self, job: Job, layout: Layout, purpose: Purpose) -> Launch:
        cores = " ".join(map(str, sorted(os.sched_getaffinity(0))))
        script = f'cores=({cores}); exec taskset -c "${{cores[LOCAL_RANK]}}" "$@"'
        return replace(super().launch(job, layout, purpose), prefix=("bash", "-c", script, "-"))


def write_inputs(folder: Path, timed_for: float) -> None:
    write_titan_data(folder)
    for name, is_short in (("short", True), ("whole", False)):
        trial = {"shorten": is_short, "timed_for": timed_for, "max_steps": 30 if is_short else 8}
        (folder / f"{name}.yaml").write_text(json.dumps({"trial": trial}))


def compared(layouts: int, seed: int) -> Iterator[tuple[float, float]]:
    """Yields the error and the spread of each of some layouts of the job."""
    command = [sys.executable, str(SCRIPT), *FLAGS.split()]
    short, whole = (
        load_spec(f"{each}.yaml", command, RANKS, switches="none") for each in ("short", "whole")
    )
    space = list(filter(short_counts, enumerate_layouts(problem_of(short, RANKS, RANKS))))
    with cpu_ranks(RANKS, Pinned(), short) as measure:
        for layout in random.Random(seed).sample(space, min(layouts, len(space))):
            began = time.monotonic()
            before, shortened, after = (measure(each, layout) for each in (whole, short, whole))
            if shortened.source != "extrapolated":
                raise SystemExit(f"{layout} ran whole steps")
            error = 2 * shortened.sustained_s / (before.sustained_s + after.sustained_s) - 1
            times = " ".join(f"{each.sustained_s:.3f}" for each in (before, shortened, after))
            load, took_s = os.getloadavg()[0], time.monotonic() - began
            print(f"{layout!s:60} {times} s: {error:+.1%} (load {load:.1f}, {took_s:.0f} s)")
            yield error, abs(before.sustained_s / after.sustained_s - 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", type=int, default=6)
    parser.add_argument("--timed-for", type=float, default=5, help="a trial's `timed_for`")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=f"{folder}/cache")
        write_inputs(Path(folder), args.timed_for)
        errors, spreads = zip(*compared(args.layouts, args.seed), strict=True)
    error, spread = statistics.median(map(abs, errors)), statistics.median(spreads)
    print(f"median error {error:.1%}, spread of repeats {spread:.1%}; target {TARGET:.0%}")
    print(f"with its sign {statistics.median(errors):+.1%}; worst {max(errors, key=abs):+.0%}")
    if spread > TARGET:
        print("too noisy to tell")
    return int(max(error, spread) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
