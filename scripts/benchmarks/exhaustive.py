"""The guided search beside a sweep of every layout, both with real trials on CPU ranks.

The sweep runs whole steps, and takes the search's winner as its baseline, so its final measures
that winner and its own in turns. Targets: the sweep's winner is not surely faster, and the search
takes at most a fifth of the time. Neither time counts the final.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from _trials import tiny_spec

from tuner.results.standings import Standings
from tuner.session import run_study
from tuner.spec.job import Request
from tuner.spec.schema import Baseline, Spec
from tuner.store.folder import StudyFolder

TARGET = 0.2


def run(spec: Spec, ranks: int, sampler: str) -> tuple[Standings, float]:
    request = Request(spec=spec, gpus=ranks, device="cpu", sampler=sampler, address="local")
    with tempfile.TemporaryDirectory() as scratch:
        standings = run_study(request, StudyFolder(Path(scratch)), lambda _: None).standings
    times_s = [trial.result.wall_s for trial in standings.trials if trial.phase == "search"]
    print(
        f"{sampler}: {len(times_s)} trials in {sum(times_s):.0f} s, won by {standings.best.layout}"
    )
    return standings, sum(times_s)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    args = parser.parse_args()
    common = {"gbs": 32, "budget": {"trials": 1000}}
    guided, search_s = run(tiny_spec(**common), args.ranks, "guided")
    found = {knob: getattr(guided.best.layout, knob) for knob in Baseline.model_fields}
    final = {"finalists": 3, "rounds": 4}
    whole = tiny_spec(**common, baseline=found, trial={"shorten": False}, final=final)
    swept, sweep_s = run(whole, args.ranks, "grid")
    lead, ratio = swept.verdict.speedup, search_s / sweep_s
    print(f"the sweep's winner leads by {lead.value:.3f} ({lead.low:.3f} to {lead.high:.3f})")
    print(f"time {ratio:.3f} of the sweep's; target {TARGET}")
    return int(lead.low > 1 or ratio > TARGET)


if __name__ == "__main__":
    sys.exit(main())
