"""Long and wide studies, with the trainer that sleeps.

Targets: four times the devices finish a list of trials 3.5 times sooner; the driver grows by
under 10% from trial 50 to trial 500; `status` on 1,000 trials takes under 2 s.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.support.sleeping import write_sleeping_spec

TUNE = [sys.executable, "-P", "-m", "tuner"]


def run(folder: Path, trials: int, devices: int, step_s: float) -> tuple[float, list[float]]:
    """The time from the first trial's start to the last one's end, and the driver's MiB at each."""
    folder.mkdir()
    arguments = write_sleeping_spec(folder, step_s, gbs=[14414400, 10810800, 8648640])
    arguments += ["--gpus=1", "--device=cpu", f"--parallel={devices}", f"--trials={trials}"]
    pipes = {"stderr": subprocess.PIPE, "stdout": subprocess.DEVNULL, "text": True}
    times, sizes_mib = [], []
    with subprocess.Popen([*TUNE, "run", *arguments], cwd=folder, **pipes) as driver:
        for line in driver.stderr:
            if line.startswith(("[1/", "    trial")) and len(times) <= trials:
                times.append(time.perf_counter())
                sizes_mib.append(psutil.Process(driver.pid).memory_info().rss / 2**20)
    if driver.returncode:
        raise SystemExit(f"the study ended with status {driver.returncode}: {line}")
    return times[-1] - times[0], sizes_mib


def status_s(study: Path) -> float:
    start = time.perf_counter()
    subprocess.run([*TUNE, "status", study], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        one_s, four_s = (run(Path(scratch, str(n)), 32, n, step_s=1.5)[0] for n in (1, 4))
        print(
            f"32 trials: {one_s:.0f} s on one device, {four_s:.0f} s on four: {one_s / four_s:.2f}x"
        )
        _, sizes_mib = run(Path(scratch, "long"), 1000, 2, step_s=0.001)
        early, late, last = (sizes_mib[trial] for trial in (50, 500, 1000))
        print(f"driver: {early:.1f} MiB at trial 50, {late:.1f} at 500, {last:.1f} at 1,000")
        took_s = statistics.median(status_s(Path(scratch, "long/s")) for _ in range(5))
        print(f"status on 1,000 trials: {took_s:.2f} s")
    return int(one_s / four_s < 3.5 or late > 1.1 * early or took_s > 2)


if __name__ == "__main__":
    sys.exit(main())
