"""`tune profile` on jobs with a planted cause, on their healthy twins, and on a large trace.

Targets: a planted cause comes first, and its twin has no finding. A trace of 200 MB takes under
20 s and 1.5 GB.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
TUNE = [sys.executable, "-m", "tuner", "profile", "--json"]
ALONE = "data_loading host_work small_kernels padding recomputation slow_kernel saving evaluation"
RANKS = dict.fromkeys(ALONE.split(), 1)
RANKS |= dict.fromkeys(("gradient_sync", "communication", "pipeline_bubble", "straggler"), 2)
TRACE_BYTES, MOST_S, MOST_BYTES = 200e6, 20, 1.5e9


def findings_of(cause: str, kind: str) -> dict[str, float]:
    ranks = str(RANKS[cause])
    job = ["torchrun", "--nproc-per-node", ranks, str(ROOT / "tests/support/planted.py")]
    command = [*TUNE, "--gpus", ranks, "--device", "cpu", "--", *job, cause, kind]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return {x["cause"]: round(x["share"], 2) for x in json.loads(done.stdout)["findings"]}


def is_told_apart(cause: str) -> bool:
    slow, healthy = (findings_of(cause, kind) for kind in ("slow", "healthy"))
    print(f"{cause}: {slow or 'no finding'}; its twin: {healthy or 'no finding'}", flush=True)
    return next(iter(slow), None) == cause and not healthy


def reads_a_large_trace(path: Path) -> bool:
    """Its events are as short as a GPU trace's ever are, so that they are as many as can be."""
    with path.open("w") as file:
        file.write('{"traceEvents": [')
        for number in range(10**9):
            for kind, name in (("cpu_op", "aten::mm"), ("cuda_runtime", "launch"), ("kernel", "k")):
                event = {"ph": "X", "cat": kind, "name": name, "pid": 1, "tid": 1, "dur": 7.5}
                args = {"External id": number, "correlation": number, "Sequence number": number}
                file.write(json.dumps({**event, "ts": 1e12 + 10 * number, "args": args}) + ",\n")
            if number % 1000 == 0 and file.tell() > TRACE_BYTES:
                break
        file.write('{"ph": "M"}]}')
    began, child = time.monotonic(), subprocess.Popen([*TUNE, path], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    took_s, peak = time.monotonic() - began, 1024 * usage.ru_maxrss
    print(f"a trace of {path.stat().st_size / 1e6:.0f} MB: {took_s:.1f} s, {peak / 1e9:.2f} GB")
    return status == 0 and took_s < MOST_S and peak < MOST_BYTES


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*RANKS, "trace"], default=[*RANKS, "trace"])
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        met = [
            reads_a_large_trace(Path("trace.json")) if name == "trace" else is_told_apart(name)
            for name in parser.parse_args().only
        ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
