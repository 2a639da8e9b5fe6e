"""The guided search beside a sweep of every layout, both with real trials on CPU ranks.

The sweep runs whole steps, and takes the search's winner as its baseline, so its final measures
that winner and its own in turns. Targets: the sweep's winner is not surely faster, and the search
takes at most a fifth of the time. Neither time counts the final.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

TARGET = 0.2
SPEC = {"extends": "gpt-tiny", "budget": {"trials": 1000}}


def run(spec: dict[str, Any], ranks: int, sampler: str) -> tuple[dict[str, Any], float]:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "spec.yaml").write_text(json.dumps(spec))
        command = [sys.executable, "-P", "-m", "tuner", "run", "spec.yaml", "--gpus", str(ranks)]
        command += ["--device", "cpu", "--address", "local", "--sampler", sampler, "--json"]
        study = json.loads(subprocess.check_output(command, cwd=scratch))
    times_s = [trial["wall_s"] for trial in study["trials"] if trial["phase"] == "search"]
    print(f"{sampler}: {len(times_s)} trials in {sum(times_s):.0f} s")
    return study, sum(times_s)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    args = parser.parse_args()
    guided, search_s = run(SPEC, args.ranks, "guided")
    found = guided["best"]["layout"]
    whole = {"baseline": found, "trial": {"shorten": False}, "final": {"rounds": 3}}
    swept, sweep_s = run(SPEC | whole, args.ranks, "grid")
    lead, ratio = swept["final"]["speedup"], search_s / sweep_s
    print("the sweep's winner leads by {value:.3f} ({low:.3f} to {high:.3f})".format(**lead))
    print(f"time {ratio:.3f} of the sweep's; target {TARGET}")
    return int(lead["low"] > 1 or ratio > TARGET)


if __name__ == "__main__":
    sys.exit(main())
