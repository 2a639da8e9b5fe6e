"""Six ordinary jobs, each tuned as it is typed, on CPU ranks.

JOBS is a folder with a `prep.py` and a folder for each job. The benchmark works in a copy.
Targets: the folder is unchanged; the export takes the same samples to the same weights; the first
timed step comes at most 10 s later than in the job alone; the probe adds under 1% to a step; and
where an expert has tuned the job, the export is within 5% of their speed.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, chdir
from pathlib import Path

import numpy as np
from probe import started, step_s

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.support.fine_tuning import contents
from tuner.adapters.registry import trainer_of
from tuner.dispatch.trial.runner import with_checks
from tuner.records import Checks
from tuner.results.ranking import Ranking, read_ranking
from tuner.store.folder import StudyFolder

TORCHRUN = "torchrun --standalone --local-addr 127.0.0.1 --nproc_per_node 2 train.py"
JOBS = {
    "sft": (2, TORCHRUN),
    "dpo": (2, "trl dpo --config dpo.yaml"),
    "ddp": (2, TORCHRUN),
    "diffusion": (1, "accelerate launch --cpu train.py --gradient_accumulation_steps 8"),
    "hydra": (1, "python train.py"),
    "lightning": (2, "python train.py"),
}
# On a host with no GPU, TRL's launcher starts one process whatever its recipe says.
ALONE = {"dpo": TORCHRUN.replace("train.py", "-m trl.scripts.dpo --config dpo.yaml --use_cpu")}
EXPERT = {  # the edits to train.py by which an expert tuned it
    "sft": ("size=1, gradient_accumulation_steps=16", "size=4, gradient_accumulation_steps=4, "
            "padding_free=True"),
    "ddp": ('"--workers", type=int, default=0', '"--workers", type=int, default=4'),
}  # fmt: skip
LATER_S, STEP_SHARE, TURNS_S, OF_EXPERT = 10, 0.01, 15, 0.95


def third_step_s(log: str, began: float) -> float:
    return float(re.findall(r"third step at ([\d.]+)", log)[0]) - began


def observed(command: list[str]) -> tuple[list[dict], float]:
    """What each rank saw in its first steps, and the seconds to the third."""
    with tempfile.TemporaryDirectory() as seen:
        began, env = time.time(), os.environ | {"OBSERVE": seen}
        log = subprocess.run(command, env=env, capture_output=True, text=True)
        ranks = [json.loads(path.read_text()) for path in sorted(Path(seen).iterdir())]
    if not ranks:
        raise SystemExit(log.stdout + log.stderr)
    return ranks, third_step_s(log.stdout, began)


def compared(own: list[dict], export: list[dict]) -> tuple[str, bool]:
    digests = [np.sum([rank["digests"] for rank in each], axis=0) for each in (own, export)]
    if np.allclose(*digests):
        a, b = (np.array(each[0]["weights"]) for each in (own, export))
        gap = np.linalg.norm(a - b) / np.linalg.norm(a)
        return f"the same samples in each step, and weights {gap:.0e} apart", gap < 1e-3
    pairs = zip(own[0]["fetched"], export[0]["fetched"], strict=False)
    if own[0]["fetched"] and all(a == b for a, b in pairs):
        return "the same samples in the same order, with other noise", True
    return "OTHER SAMPLES", False


def probes_share(ranking: Ranking) -> float:
    """What the probe adds to a step of the baseline: the median over steps taken in turns."""
    job, times = ranking.job, {"export": list[float](), "confirm": list[float]()}
    assert ranking.baseline is not None
    launches = {name: trainer_of(job.spec).launch(job, ranking.baseline, name) for name in times}
    launches["confirm"] = with_checks(launches["confirm"], job, Checks(tries_worst=False))
    os.environ["OBSERVE"] = "turns"
    with ExitStack() as stack:
        jobs = [(name, started(launch, stack, job.gpus)) for name, launch in launches.items()]
        ends_at = time.monotonic() + TURNS_S
        while len(times["export"]) < 48 and (
            len(times["export"]) < 24 or time.monotonic() < ends_at
        ):
            jobs.reverse()
            for name, ranks in jobs:
                for rank in ranks:
                    print(file=rank.stdin, flush=True)
                times[name].append(step_s(ranks))
    del os.environ["OBSERVE"]
    pairs = zip(times["confirm"][2:], times["export"][2:], strict=True)
    return statistics.median(a / b for a, b in pairs) - 1


def stepping_s(command: list[str]) -> float:
    """The seconds from a whole run's third step to its last."""
    env = os.environ | {"OBSERVE": "whole"}
    log = subprocess.run(command, env=env, capture_output=True, text=True)
    if not (ends := dict(re.findall(r"step (\d+) at ([\d.]+)", log.stdout))):
        raise SystemExit(log.stderr)
    return float(ends[max(ends, key=int)]) - float(ends["3"])


def over_the_expert(name: str, export: list[str]) -> float:
    """The export's speed over the expert's, from two whole runs of each, in turns."""
    Path("expert.py").write_text(Path("train.py").read_text().replace(*EXPERT[name]))
    expert = JOBS[name][1].replace("train.py", "expert.py").split()
    times = [stepping_s(each) for each in (expert, export, export, expert)]
    return (times[0] + times[3]) / (times[1] + times[2])


def meets_the_targets(name: str, study: Path, more: list[str]) -> bool:
    (ranks, command), before, began = JOBS[name], contents(Path()), time.time()
    words = ["run", "--gpus", str(ranks), "--device", "cpu", "--study", str(study), *more, "--"]
    tune = [sys.executable, "-m", "tuner", *words, *command.split()]
    done = subprocess.run(
        tune, env=os.environ | {"OBSERVE": "start"}, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(done.stderr)
    took_s, is_unchanged = time.time() - began, contents(Path()) == before
    ranking = read_ranking(folder := StudyFolder(study))
    tuned_s = third_step_s((folder.trial(0) / "rank0.log").read_text(), began)
    own, alone_s = observed(ALONE.get(name, command).split())
    export = ["bash", str(study / "launch.sh")]
    said, is_same = compared(own, observed(export)[0])
    share, speedup = probes_share(ranking), ranking.speedup_of(ranking.best.layout)
    print(f"{name}: {ranking.best.layout}, {speedup:.2f}x in {took_s:.0f} s")
    print(f"  the folder is {'unchanged' if is_unchanged else 'CHANGED'}; the export takes {said}")
    print(f"  first timed step {tuned_s - alone_s:+.1f} s; a step {share:+.1%}", flush=True)
    is_met = is_unchanged and is_same and tuned_s - alone_s <= LATER_S and share < STEP_SHARE
    if name in EXPERT:
        print(f"  {(ratio := over_the_expert(name, export)):.2f}x the expert's speed", flush=True)
        is_met &= ratio >= OF_EXPERT
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", type=Path, metavar="JOBS")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    args, more = parser.parse_known_args()  # the others go to `tune run`
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    observer = str(Path(__file__).with_name("_observer"))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(
            PATH=path, PYTHONPATH=observer, HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo"
        )
        copy = shutil.copytree(args.jobs, Path(scratch, "jobs"), copy_function=shutil.copyfile)
        subprocess.run([sys.executable, "prep.py"], cwd=copy, check=True, capture_output=True)
        met = []
        for name in args.only:
            with chdir(copy / name):
                met.append(meets_the_targets(name, Path(scratch, name), more))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
