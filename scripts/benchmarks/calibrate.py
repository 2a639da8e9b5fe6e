"""Fits the cost models' constants to tables of runs, and with --write stores them.

Each constant has one general value, and each trainer may differ from it at a price. Nothing is
fitted for a sweep, a model or a device.
"""

import argparse
import sys
from collections import Counter
from dataclasses import dataclass

import numpy as np
from _sweeps import Tables, add_tables_argument, read_tables, sweeps_of
from scipy.optimize import least_squares, minimize
from scipy.special import ndtr

from tuner.cost.arrays import Array, Indices
from tuner.cost.calibration import FILE, Calibration, Constants, Errors, Published
from tuner.cost.cases import case_of_row
from tuner.cost.forecast import Accuracy, Forecast, scores_of
from tuner.cost.timing import SPREADS, timing
from tuner.tables.rows import Row

NEUTRAL = Calibration(
    general=Constants(scales=dict.fromkeys(SPREADS, 1.0), state_slack=0, activation_slack=0),
    trainers={},
)
TIME_ERROR = 0.05  # of a contender, where the model holds
GENERAL_SHARE, TRAINER_SHARE = 0.3, 0.18  # of `SPREADS`, as priors
# Each table may be faster or slower as a whole. That is its site's doing, and is not kept.
SITE_SPREAD = 0.02
USUAL_SLACK, SLACK_SPREAD = np.array([0.04, 0.1]), np.array([0.04, 0.12])
MEMORY_ERROR = 0.06
OOM_WEIGHT = 4  # few are published
CRASH_RATE = 0.1  # of runs that fit, in a table that does not say why a run failed


@dataclass(frozen=True)
class Runs:
    rows: list[Row]
    forecast: Forecast
    table: Indices
    trainer: Indices
    share: Array  # of the sweep's best throughput
    weight: Array  # a large table must not drown the others


def runs_of(tables: Tables, trainers: list[str]) -> Runs:
    sweeps = [(sweep, len(rows)) for rows in tables.values() for sweep in sweeps_of(rows)]
    rows = [row for sweep, _ in sweeps for row in sweep]
    sizes = [len(sweep) for sweep, _ in sweeps]
    best = np.repeat([max(row.rate for row in sweep) or 1 for sweep, _ in sweeps], sizes)
    return Runs(
        rows=rows,
        forecast=Forecast.of([case_of_row(row) for row in rows], NEUTRAL),
        table=np.repeat(np.arange(len(tables)), [len(rows) for rows in tables.values()]),
        trainer=np.array([trainers.index(row.framework.lower()) for row in rows]),
        share=np.array([row.rate for row in rows]) / best,
        weight=np.repeat([min(1, np.sqrt(60 / count)) for _, count in sweeps], sizes),
    )


def fit_scales(runs: Runs, trainers: int) -> Array:
    """Logarithms: a row for the general values, and one for each trainer."""
    ran = runs.share > 0
    timed, table, trainer = runs.forecast.take(ran), runs.table[ran], runs.trainer[ran]
    measured = np.log([row.step_s for row in runs.rows if row.rate])
    weight = runs.weight[ran] * (0.1 + runs.share[ran] ** 2)
    count = (1 + trainers) * len(SPREADS)
    spreads = np.array([GENERAL_SHARE, *[TRAINER_SHARE] * trainers])[:, None] * [*SPREADS.values()]

    def logs_of(flat: Array) -> Array:
        logs = flat[:count].reshape(spreads.shape) * spreads
        logs[1:] += logs[0]
        return logs

    def residuals(flat: Array) -> Array:
        scales = np.exp(logs_of(flat)[1 + trainer]).T
        errors = np.log(timing(timed.knobs, timed.work, scales).total) - measured
        errors += flat[count:][table] * SITE_SPREAD
        # Cauchy's loss: some published runs are ten times slower than their neighbours.
        losses = np.sign(errors) * np.sqrt(weight * 2 * np.log1p((errors / TIME_ERROR) ** 2))
        return np.concatenate([losses, flat])

    return logs_of(least_squares(residuals, np.zeros(count + table.max() + 1), ftol=1e-5).x)


def fit_slack(runs: Runs, trainers: int) -> Array:
    """By which runs fitted: tables give few true peaks, but all give that."""
    tensors, limit_mib = runs.forecast.tensors, runs.forecast.limit_mib
    parts = np.array([tensors.state, tensors.total - tensors.state]).T
    status = np.array([row.status for row in runs.rows])
    weight = runs.weight * np.where(status == "oom", OOM_WEIGHT, 1)

    def loss(flat: Array) -> float:
        general, *offsets = flat.reshape(1 + trainers, 2) * SLACK_SPREAD
        slack = np.maximum(0, USUAL_SLACK + general + np.array(offsets)[runs.trainer])
        needed_mib = tensors.total + (slack * parts).sum(axis=1)
        fits = ndtr(np.log(limit_mib / needed_mib) / MEMORY_ERROR)
        failed = 1 - fits * (1 - CRASH_RATE)
        chance = np.select([status == "ok", status == "oom"], [fits, 1 - fits], failed)
        return float(flat @ flat / 2 - weight @ np.log(0.01 + chance))

    found = minimize(loss, np.zeros(2 * (1 + trainers)), bounds=[(-3, 3)] * 2 * (1 + trainers)).x
    found = found.reshape(1 + trainers, 2) * SLACK_SPREAD
    found[1:] += found[0]
    return np.maximum(0, USUAL_SLACK + found)


def calibrate(tables: Tables) -> Calibration:
    trainers = sorted(Counter(row.framework.lower() for rows in tables.values() for row in rows))
    runs = runs_of(tables, trainers)
    general, *each = (
        Constants(
            scales=dict(zip(SPREADS, np.exp(logs).round(3).tolist(), strict=True)),
            state_slack=round(slack[0], 3),
            activation_slack=round(slack[1], 3),
        )
        for logs, slack in zip(
            fit_scales(runs, len(trainers)), fit_slack(runs, len(trainers)), strict=True
        )
    )
    return Calibration(general=general, trainers=dict(zip(trainers, each, strict=True)))


def held_out_errors(tables: Tables) -> tuple[Errors, Errors]:
    """Each table's contenders, predicted without it: by their trainer's constants, and the general.

    Every table weighs the same.
    """
    ratios, weights, has_experts = [], [], []
    for name, rows in tables.items():
        fit = calibrate({other: tables[other] for other in tables if other != name})
        forecast = Forecast.of(list(map(case_of_row, rows)), fit)
        print(f"{name}, left out: {Accuracy.of(scores_of(rows, forecast))}", flush=True)
        contenders = [
            row
            for sweep in sweeps_of(rows)
            for best in [max(each.rate for each in sweep)]
            for row in sweep
            if row.step_s and 2 * row.rate >= best > 0
        ]
        cases, measured = list(map(case_of_row, contenders)), [row.step_s for row in contenders]
        fits = fit, Calibration(general=fit.general, trainers={})
        ratios.append([np.array(measured) / Forecast.of(cases, each).step_s for each in fits])
        weights += [1 / len(cases)] * len(cases)
        has_experts += [bool(case.setting.model.layer.routers) for case in cases]

    def ends(values: Array, kind: bool) -> tuple[float, float]:
        weight = np.array(weights) * (np.array(has_experts) == kind)
        low, high = np.quantile(values, [0.1, 0.9], weights=weight, method="inverted_cdf")
        return round(low, 2), round(high, 2)

    own, general = (Errors(dense=ends(x, False), experts=ends(x, True)) for x in np.hstack(ratios))
    return own, general


def published(tables: Tables) -> tuple[Published, ...]:
    settings = (case_of_row(row).setting for rows in tables.values() for row in rows if row.rate)
    counts = Counter((s.trainer, s.profile.name, bool(s.model.layer.routers)) for s in settings)
    return tuple(
        Published(trainer=trainer, profile=profile, has_experts=has_experts, runs=runs)
        for (trainer, profile, has_experts), runs in sorted(counts.items())
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_tables_argument(parser)
    parser.add_argument("--write", action="store_true", help=f"replace {FILE.name}")
    args = parser.parse_args()
    tables = read_tables(args.tables)
    calibration = calibrate(tables)
    columns = {"general": calibration.general, **calibration.trainers}
    print(f"{'':18}", *(f"{name:>19}" for name in columns))
    values = [each.scales | each.model_dump(exclude={"scales"}) for each in columns.values()]
    for name in values[0]:
        print(f"{name:18}", *(f"{each[name]:19.3f}" for each in values))
    if args.write:
        errors, general_errors = held_out_errors(tables)
        print(f"Held out: {errors}; with the general constants: {general_errors}")
        backing = {"errors": errors, "general_errors": general_errors}
        calibration = calibration.model_copy(update=backing | {"published": published(tables)})
        FILE.write_text(calibration.model_dump_json(indent=2) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
