"""What the sandbox adds to a launch, and to a step that reads files. Both sides take turns."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tuner.command.launch import Launch
from tuner.dispatch.gang import LocalGang
from tuner.dispatch.trial.recorder import Recorder
from tuner.sandbox.hold import OVERLAY, Hold, kind_here
from tuner.spec.schema import TrialLimits

STEPS, SAMPLES, SAMPLE_BYTES = 300, 32, 110_000  # a sample is the size of ImageNet's mean JPEG
# Each step opens files that this process has never seen, and runs a small model on them.
JOB = f"""
import os, sys, time
from pathlib import Path
if sys.argv[1]:
    from tuner.sandbox.hold import Hold, enter
    enter(sys.argv[1], Hold(), Path(sys.argv[2]), sys.argv[3], ())
import torch
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(1100, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256))
for step in map(int, sys.stdin):
    began = time.perf_counter()
    files = [Path(sys.argv[3], f"{{step}}-{{n}}").read_bytes() for n in range({SAMPLES})]
    read = time.perf_counter()
    batch = torch.frombuffer(bytearray(b"".join(files)), dtype=torch.uint8).view(-1, 1100)
    model(batch.float()).sum().backward()
    print(time.perf_counter() - began, read - began, flush=True)
"""


def added_to_a_launch_s() -> float:
    with LocalGang() as gang:

        def took_s(hold: Hold | None) -> float:
            began = time.perf_counter()
            # The second waits until the first one's files are removed.
            for launch in (Launch(("true",), hold=hold), Launch(("true",))):
                assert Recorder(gang, TrialLimits()).run(launch) is None
            return time.perf_counter() - began

        return statistics.median(took_s(Hold()) - took_s(None) for _ in range(21))


def steps_s(kind: str, folder: Path) -> tuple[float, float, float]:
    """A plain step's seconds, a held one's over that, and the seconds added to reading a file."""
    (data := folder / "data").mkdir()
    (scratch := folder / "scratch").mkdir()
    for name in (f"{step}-{n}" for step in range(STEPS) for n in range(SAMPLES)):
        (data / name).write_bytes(os.urandom(SAMPLE_BYTES))
    os.sync()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    words = ([sys.executable, "-c", JOB, each, scratch, data] for each in ("", kind))
    jobs, rows = [subprocess.Popen(each, **pipes) for each in words], []
    for step in range(STEPS):
        took = {}
        for job in jobs[:: 1 if step % 2 else -1]:
            print(step, file=job.stdin)
            took[job] = [float(word) for word in job.stdout.readline().split()]
        (plain, plain_read), (held, held_read) = map(took.get, jobs)
        rows.append((plain, held / plain, (held_read - plain_read) / SAMPLES))
    for job in jobs:
        job.communicate()
    # Whoever goes second finds the files in the processor's cache, so each order counts as much.
    by_order = [[statistics.median(x) for x in zip(*rows[n::2], strict=True)] for n in (0, 1)]
    return tuple(map(statistics.mean, zip(*by_order, strict=True)))


def main() -> int:
    if (kind := kind_here()) != OVERLAY:
        sys.exit("This machine allows no overlay.")
    launch_s = added_to_a_launch_s()
    with tempfile.TemporaryDirectory() as folder:
        step_s, ratio, file_s = steps_s(kind, Path(folder))
    print(f"a launch: {launch_s:+.3f} s (target 0.3)")
    print(
        f"a step of {step_s * 1e3:.0f} ms that reads {SAMPLES} files: {ratio - 1:+.2%} (target 1%)"
    )
    print(f"a file: {file_s * 1e6:+.0f} microseconds")
    return int(launch_s > 0.3 or ratio > 1.01)


if __name__ == "__main__":
    sys.exit(main())
