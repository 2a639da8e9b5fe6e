"""How often a study crowns the right layout, and at what cost, on the step times of real runs.

The scorer builds studies of six close layouts from a file of runs. Each goes through the real log
reader, stopwatch, rule and loop, beside two plain rules. The last line is tune's figures as JSON.
"""

import argparse
import json
import runpy
import statistics
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from tests.support.logged import SIZES, study_of, template_job  # noqa: E402
from tuner.results.notes import warnings  # noqa: E402

LEAST = {"within_2pct": 0.88, "covered": 0.9}
MOST = {"minutes": 18, "silently_off_5pct": 0.03, "warned": 0.3, "width": 0.12}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", required=True, help="a JSON line a run, with its `step_s`")
    parser.add_argument("--scorer", help="default: ../checks/real_noise.py, from the series")
    parser.add_argument("--studies", type=int, default=1000)
    args = parser.parse_args()
    beside = (Path(args.series).resolve().parents[1], ROOT.parent / "shared")
    places = [args.scorer] if args.scorer else [each / "checks/real_noise.py" for each in beside]
    if not (found := [each for each in places if Path(each).is_file()]):
        parser.error(f"{places[0]} is not found. Give --scorer.")
    scorer, job = runpy.run_path(str(found[0])), template_job()

    def ours(study):
        def launch(trial):
            return study.launch(SIZES.index(trial.layout.mbs))

        ranking = study_of(job, launch, launch_s=study.launch_s)
        speedup, winner = ranking.verdict.speedup, SIZES.index(ranking.best.layout.mbs)
        return scorer["Answer"](winner, (speedup.low, speedup.high), bool(warnings(ranking)))

    for name, repeats in (("one long launch each", 0), ("and the closest once more", 1)):
        rule = scorer["plain"](statistics.fmean, 61, 100, repeats)
        print(f"{name}: {scorer['score'](rule, args.series, args.studies)}", flush=True)
    figures = scorer["score"](ours, args.series, args.studies)
    print(json.dumps(figures))
    has_missed = any(figures[key] < least for key, least in LEAST.items())
    return int(has_missed or any(figures[key] > most for key, most in MOST.items()))


if __name__ == "__main__":
    sys.exit(main())
