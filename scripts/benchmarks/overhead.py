"""What a trial costs beyond its steps, beside a cold torchrun of the same trial.

Overhead is wall time less the time of every step, warm-up included. A trial's wall time runs from
the end of the trial before it to its own end, so it includes the sampler, the journal and Ray.
Target: at most a tenth of the cold run's overhead.
The final starts cold on purpose, and is left out.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tuner.adapters.specs import load_spec
from tuner.logs.own import OwnLog
from tuner.logs.readings import Step
from tuner.search.running import Event, TrialEnded
from tuner.spec.job import Request
from tuner.store.folder import StudyFolder
from tuner.study.session import run_study

TARGET = 0.1


def in_steps_s(log: str) -> float:
    readings = (reading for line in log.splitlines() for reading in OwnLog().read(line))
    return sum(reading.step_s for reading in readings if isinstance(reading, Step))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spec", default="gpt-tiny")
    parser.add_argument("--gpus", type=int, default=4)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--layouts", type=int, default=5)
    args = parser.parse_args()
    spec = load_spec(args.spec).overridden(trials=args.layouts + 1)
    request = Request(spec=spec, gpus=args.gpus, device=args.device, sampler="random")
    ended_at: list[float] = []

    def note_end(event: Event) -> None:
        if isinstance(event, TrialEnded):
            ended_at.append(time.perf_counter())

    ratios = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = StudyFolder(Path(scratch))
        trials = run_study(request, folder, note_end).ranking.trials
        for trial in (each for each in trials[1:] if each.measurement and each.phase == "search"):
            files = folder.trial(trial.number)
            warm_s = ended_at[trial.number] - ended_at[trial.number - 1]
            warm_s -= in_steps_s((files / "rank0.log").read_text())
            start = time.perf_counter()
            cold = subprocess.run([files / "trial.sh"], capture_output=True, text=True, check=True)
            cold_s = time.perf_counter() - start - in_steps_s(cold.stdout)
            ratios.append(warm_s / cold_s)
            print(f"{trial.layout!s:75} {warm_s:5.2f} s / {cold_s:5.2f} s = {ratios[-1]:.3f}")
    print(f"median {statistics.median(ratios):.3f}, worst {max(ratios):.3f}, target {TARGET}")
    return int(max(ratios) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
