"""What a whole study costs, beside a sweep of every layout and beside FlagScale's procedure.

The order of trials is a replay of published sweeps, with the trainer's name hidden. Their cost is
booked from the published step times: see docs/benchmarks.md.
"""

import argparse
import random
import statistics
import sys

import _peers
from _sweeps import add_tables_argument, read_tables, sweeps_of
from search import is_scored

from tuner.cost.calibration import fitted
from tuner.cost.cases import case_of_row
from tuner.cost.forecast import Forecast
from tuner.cost.plan import START_S, whole_steps
from tuner.spec.schema import FinalSettings, TrialLimits
from tuner.study.replay import replay_sweep
from tuner.tables.rows import Row

LAUNCH_S, NEAR, WITHIN_REACH = START_S["cuda"], 0.98, 0.97
SHORT, WHOLE = TrialLimits(), TrialLimits(shorten=False)
OURS, SWEEP = "tune, with its final", "every layout"
PEER, TOLD = "FlagScale, to its end", "FlagScale, told when"
TARGET = 0.2  # of the sweep's GPU-hours


def costs_of(rows: list[Row]) -> dict[str, tuple[int, float, float]]:
    """Each procedure's launches, seconds, and share of the best speed."""
    rows = random.Random(0).sample(rows, len(rows))  # a table may be sorted by its results
    cases = [case_of_row(row.model_copy(update={"framework": "other"})) for row in rows]
    layouts, best = [case.layout for case in cases], max(row.rate for row in rows)
    steps_s = [row.step_s if row.rate and row.step_s else 0 for row in rows]

    def booked(order, limits, final=()):
        steps = whole_steps([layouts[n] for n in order], limits)
        seconds = sum(LAUNCH_S + count * steps_s[n] for n, count in zip(order, steps, strict=True))
        seconds += sum(LAUNCH_S + limits.least_steps(steps_s[n]) * steps_s[n] for n in final)
        return len(order) + len(final), seconds, max(rows[n].rate for n in order) / best

    ours = replay_sweep(rows, cases, fitted()).order
    fastest = sorted(ours, key=lambda n: -rows[n].rate)[: FinalSettings().finalists]
    finalists = [n for n in fastest if rows[n].rate >= WITHIN_REACH * rows[fastest[0]].rate]
    forecast = Forecast.of(cases, fitted())
    theirs = _peers.flagscale(rows, layouts, forecast)
    enough = 1 + next(place for place, n in enumerate(theirs) if rows[n].rate >= NEAR * best)
    return {
        OURS: booked(ours, SHORT, finalists),
        PEER: booked(_peers.flagscale_alone(rows, layouts, forecast, False) or theirs[:1], WHOLE),
        TOLD: booked(theirs[:enough], WHOLE),
        SWEEP: booked(range(len(rows)), WHOLE),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_tables_argument(parser)
    tables = read_tables(parser.parse_args().tables)
    sweeps = [sweep for rows in tables.values() for sweep in filter(is_scored, sweeps_of(rows))]
    if not sweeps:
        parser.error("no sweep in these tables has 20 rows")
    costs, hours = list(map(costs_of, sweeps)), {}
    print(f"{len(sweeps)} sweeps".ljust(22), "launches  minutes  GPU-hours  share")
    for name in (OURS, PEER, TOLD, SWEEP):
        launches, seconds, shares = zip(*(each[name] for each in costs), strict=True)
        hours[name] = [s * sweep[0].gpus / 3600 for s, sweep in zip(seconds, sweeps, strict=True)]
        means = list(map(statistics.fmean, (launches, seconds, hours[name], shares)))
        print(f"{name:22} {means[0]:8.1f} {means[1] / 60:8.1f} {means[2]:10.1f} {means[3]:6.3f}")
    return int(sum(hours[OURS]) > TARGET * sum(hours[SWEEP]))


if __name__ == "__main__":
    sys.exit(main())
