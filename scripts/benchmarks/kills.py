"""`kill -9` of the driver at random moments of real studies: gpt-tiny on two CPU ranks.

After each kill no process may be left 10 seconds on, the study must open, every trial that was
reported or recorded as finished must be as it was, and no layout may have been searched twice.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from tuner.dispatch.node.descendants import adopt_orphans, kill_descendants, reap

TUNE = [sys.executable, "-P", "-m", "tuner"]
RUN = [*TUNE, "run", "gpt-tiny", "--gpus", "2", "--device", "cpu", "--keep-going", "--study"]
GONE_S = 10
# A moment is a delay after one of these lines, so that every stage is hit on any machine.
STAGES = {"Starting": 5.0, "Reserving": 6.0, "Budget": 0.3, "] trial": 6.0}
WEIGHTS = (2, 1, 1, 5)


def kill_once(study: Path, rng: random.Random) -> tuple[str, bool]:
    """Returns the driver's output, and whether it was still running when its moment came."""
    (line,) = rng.choices(list(STAGES), WEIGHTS)
    delay_s, log = rng.uniform(0, STAGES[line]), study.with_suffix(".log")
    with log.open("wb") as file:
        driver = subprocess.Popen([*RUN, study], stdout=file, stderr=file)
    while driver.poll() is None and line not in log.read_text():
        time.sleep(0.01)
    try:
        driver.wait(delay_s)
    except subprocess.TimeoutExpired:
        driver.kill()
    if driver.wait() not in (0, -9):
        raise SystemExit(f"the study failed by itself:\n{log.read_text()}")
    return log.read_text(), driver.returncode == -9


def time_to_vanish_s() -> float:
    start = time.monotonic()
    while reap() or (alive := psutil.Process().children(recursive=True)):
        if time.monotonic() - start > GONE_S:
            names = [each.cmdline() for each in alive]
            kill_descendants()
            raise SystemExit(f"still alive after {GONE_S} s: {names}")
        time.sleep(0.02)
    return time.monotonic() - start


def check(study: Path, output: str, before: list[dict]) -> list[dict]:
    if not (before or (study / "study.json").exists()):
        return []
    status = subprocess.run([*TUNE, "status", study, "--json"], capture_output=True, check=True)
    trials = json.loads(status.stdout)["trials"]
    finished = {each["number"]: each for each in trials if each["outcome"] != "interrupted"}
    reported = map(int, re.findall(r"(?m)^    trial (\d+): ", output))
    searched = Counter(str(t["layout"]) for t in finished.values() if t["phase"] == "search")
    if trials[: len(before)] != before or not finished.keys() >= set(reported):
        raise SystemExit(f"{study} has lost or changed a trial")
    if max(searched.values(), default=0) > 1 or any(
        t["state"] != "complete" for t in finished.values()
    ):
        raise SystemExit(f"{study} has run a trial twice, or has one that failed: {trials}")
    return trials


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    adopt_orphans()
    rng, waits_s, studies, trials, finished = random.Random(args.seed), [], 1, [], 0
    with tempfile.TemporaryDirectory() as scratch:
        while len(waits_s) < args.kills:
            study = Path(scratch, f"study-{studies}")
            output, was_killed = kill_once(study, rng)
            waited_s = time_to_vanish_s()
            trials = check(study, output, trials)
            finished += output.count("\n    trial ")
            waits_s += [waited_s] * was_killed
            print(
                f"kill {len(waits_s)}: gone in {waited_s:.1f} s, {len(trials)} trials", flush=True
            )
            # A cold trial of the final outlasts every moment, so that stage gets a few kills only.
            if not was_killed or sum(each["phase"] == "confirm" for each in trials) >= 3:
                studies, trials = studies + 1, []
    print(f"{len(waits_s)} kills in {studies} studies: none of {finished} finished trials was lost")
    print(f"or run twice, and the last process was gone within {max(waits_s):.1f} s")
    return 0


if __name__ == "__main__":
    sys.exit(main())
