"""What `tune import` takes for a log of 100 MB, against reading the file and splitting its lines.

Target: under 10 s for each kind of log. Times are of the CPU, as both programs have one thread.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

STEP_S = 2.5
TARGET_S = 10  # for 100 MB
PLAIN = (
    "import sys\nfor line in open(sys.argv[1], encoding='utf-8', errors='replace'): line.split()"
)
NOISE = (
    "node{a}:{b}:{c} [{a}] NCCL INFO Channel {a:02}/0 : {a}[{a}] -> {c}[{a}] via P2P/CUMEM/read",
    "[rank{a}]: UserWarning: module {hex} has a deprecated argument, which will be removed",
    "[2026-03-01 10:{a:02}:07,{c}] [INFO] [loader.py:{c}] opened /data/shard-{hex}.bin, {b} rows",
    "  layers.{a}.attention.weight: shape ({b}, {c}), checksum {hex}",
)


def megatron(step: int, rng: random.Random) -> str:
    return (
        f" [2026-03-01 10:00:00.{step % 10**6:06}] iteration {step:8}/ 9000000 | consumed samples: "
        f"{step * 64:12} | elapsed time per iteration (ms): {STEP_S * rng.gauss(1000, 5):.1f} | "
        "throughput per GPU (TFLOP/s/GPU): 401.3 | learning rate: 3.000000E-04 | global batch size:"
        f"    64 | lm loss: {rng.uniform(2, 3):.6E} | loss scale: 1.0 | grad norm: "
        f"{rng.random():.3f} | number of skipped iterations:   0 | "
        "number of nan iterations:   0 |\n"
    )


def bar(step: int, rng: random.Random) -> str:
    minutes, seconds = divmod(int(step * STEP_S), 60)
    percent = step // 90_000
    return (
        f"\r{percent:3}%|{'█' * (percent // 4):25}| {step}/9000000 [{minutes // 60}:"
        f"{minutes % 60:02}:{seconds:02}<900:00:00, {rng.gauss(STEP_S, 0.02):5.2f}s/it]"
    )


def trainer(step: int, rng: random.Random) -> str:
    record = {"loss": round(rng.uniform(2, 3), 4), "grad_norm": rng.random(), "epoch": step / 1e6}
    frame = bar(step, rng)
    return f"{frame}\r{' ' * 70}\r{record}\n{frame}"


def noise(step: int, rng: random.Random) -> str:
    lines = (
        rng.choice(NOISE).format(
            a=rng.randrange(60),
            b=rng.randrange(10**5),
            c=rng.randrange(1000),
            hex=f"{rng.getrandbits(48):x}",
        )
        for _ in range(200)
    )
    return "\n".join([*lines, megatron(step, rng)])


def write_log(path: Path, text_of: Callable[[int, random.Random], str], megabytes: int) -> None:
    rng, step = random.Random(0), 0
    with path.open("wb") as file:
        while file.tell() < megabytes * 10**6:
            step += 1
            file.write(text_of(step, rng).encode())


def run(*arguments: str | Path) -> tuple[float, float, str]:
    """Returns a Python process's CPU seconds, its peak memory in MB, and its output."""
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout
        output = child.stdout.read()
        usage = os.wait4(child.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=100)
    megabytes = parser.parse_args().megabytes
    print("| Log | Read and split, s | `tune import`, s | Ratio | Peak memory, MB |")
    print("|---|---|---|---|---|")
    slowest_s = 0.0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.log")
        for text_of in (megatron, trainer, bar, noise):
            write_log(path, text_of, megabytes)
            plain_s = run("-c", PLAIN, path)[0]
            import_s, peak_mb, output = run("-m", "tuner", "import", path, "--json")
            step_s = json.loads(output)["step_s"]
            assert abs(step_s / STEP_S - 1) < 0.02, f"{text_of.__name__} was read as {step_s} s"
            cells = f"{plain_s:.2f} | {import_s:.1f} | {import_s / plain_s:.0f} | {peak_mb:.0f}"
            print(f"| {text_of.__name__} | {cells} |", flush=True)
            slowest_s = max(slowest_s, import_s)
    return int(slowest_s > TARGET_S * megabytes / 100)


if __name__ == "__main__":
    sys.exit(main())
