"""What a trial's way of timing adds to a step of Hugging Face's Trainer, at uneven lengths.

Three jobs of two ranks take the same steps in turn: the user's own, a trial with the probe, and a
trial with flags alone. The script times them itself. Target: the probe changes a step by under 1%.
"""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from _trials import cpu_job

from tuner.adapters.registry import trainer_of
from tuner.adapters.specs import load_spec
from tuner.command.launch import Launch
from tuner.study.judging import likeliest_first

RANKS, WARMUP, STEPS, TARGET = 2, 3, 90, 0.01
COMMAND = [
    *("torchrun", f"--nproc-per-node={RANKS}", str(Path(__file__).with_name("_trainer_rank.py"))),
    *("--per_device_train_batch_size", "1", "--gradient_accumulation_steps", "8"),
    *("--output_dir", "out", "--save_strategy", "no", "--ddp_find_unused_parameters", "false"),
]
Ranks = list[subprocess.Popen[str]]


def started(launch: Launch, stack: ExitStack, count: int = RANKS) -> Ranks:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    launch.write_files(folder, os.environ)
    with socket.create_server(("127.0.0.1", 0)) as free:
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    env |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count))
    env = {} if launch.is_alone else env
    env |= launch.defaults
    env |= {**os.environ, **launch.chosen_env, **launch.probe_env(folder, os.environ)}
    env["TUNE_PROBE"] = str(folder / "reports")
    ranks = []
    for rank in map(str, range(count)):
        process = subprocess.Popen(
            launch.spelled(folder, sys.executable, rank),
            cwd=launch.directory,
            env=env | ({} if launch.is_alone else {"RANK": rank, "LOCAL_RANK": rank}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        ranks.append(stack.enter_context(process))
        stack.callback(process.kill)
    step_s(ranks)
    return ranks


def step_s(ranks: Ranks) -> float:
    """Waits for the step's end, and returns its time on the slower rank."""
    lines = (next(line for line in rank.stdout if line.startswith("took ")) for rank in ranks)
    return max(float(line.split()[1]) for line in lines)


def main() -> int:
    job = cpu_job(load_spec(None, COMMAND, RANKS), RANKS, shorten=False)
    own, trial = (
        trainer_of(job.spec).launch(job, likeliest_first(job)[0], purpose)
        for purpose in ("export", "search")
    )
    launches = {"own": own, "probe": trial, "flags": replace(trial, probe=None)}
    times: dict[str, list[float]] = {name: [] for name in launches}
    with ExitStack() as stack:
        jobs = [(name, started(launch, stack)) for name, launch in launches.items()]
        for step in range(WARMUP + STEPS):
            for name, ranks in jobs[step % 3 :] + jobs[: step % 3]:
                for rank in ranks:
                    print(file=rank.stdin, flush=True)
                times[name].append(step_s(ranks))
    changes = {}
    for name in ("probe", "flags"):
        ratios = [a / b for a, b in zip(times[name], times["own"], strict=True)][WARMUP:]
        low, changes[name], high = (each - 1 for each in statistics.quantiles(ratios))
        print(f"{name}: {changes[name]:+.1%} at the median; quartiles {low:+.1%} and {high:+.1%}")
    print(f"a step takes {statistics.median(times['own']):.2f} s; target {TARGET:.0%}")
    return int(abs(changes["probe"]) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
