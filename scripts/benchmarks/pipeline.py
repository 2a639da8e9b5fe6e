"""The built-in trainer's step time over that of DeepSpeed's own PipelineEngine.

Both run in the same processes, on the same layers, weights and data, taking steps in turn. The
figure is the median ratio of neighbouring steps. Target: at most 1.05 on every layout.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from pathlib import Path

TARGET = 1.05
MODEL = "--layers 4 --hidden 256 --heads 4 --vocab 1024 --seq 128 --gbs 16 --mbs 2"
# PipelineEngine has no interleaving of this kind, and no ZeRO above 1.
LAYOUTS = (
    (2, "--pp 2"),
    (2, "--pp 2 --recompute full"),
    (2, "--dp 2"),
    (2, "--dp 2 --zero 1"),
    (4, "--pp 4"),
    (4, "--dp 2 --pp 2"),
    (4, "--dp 2 --pp 2 --zero 1"),
    (4, "--mp 2 --pp 2"),
    (4, "--mp 2 --pp 2 --scatter-gather"),
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", default="21")
    args = parser.parse_args()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr", "127.0.0.1"]
    program = Path(__file__).with_name("_pipeline_rank.py")
    worst = 0.0
    for ranks, layout in LAYOUTS:
        flags = f"{MODEL} {layout} --device {args.device} --steps {args.steps}".split()
        done = subprocess.run(
            [*torchrun, "--nproc-per-node", str(ranks), program, *flags],
            env=os.environ | {"DS_ACCELERATOR": args.device, "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(done.stderr)
        found = json.loads(done.stdout.partition("RESULT ")[2].splitlines()[0])
        if not math.isclose(*found["first_losses"], rel_tol=1e-2):
            sys.exit(f"{layout}: the two do not train the same model: {found['first_losses']}")
        worst = max(worst, found["ratio"])
        times = f"ours {found['ours_s']:.3f} s, PipelineEngine {found['theirs_s']:.3f} s"
        print(f"{layout:32} {times}, ratio {found['ratio']:.3f}", flush=True)
    print(f"worst {worst:.3f}, target {TARGET}")
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
