"""The guided search beside five other procedures, replayed on tables of published sweeps.

"held out" is the guided search with constants that were fitted without the sweep's own table.
A "stranger" has the trainer's name hidden, so it gets the general constants and Megatron's engine.
The figures are those of docs/benchmarks.md, which also says what each means.
"""

import argparse
import random
import sys
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path

import _peers
import numpy as np
from _sweeps import Tables, add_tables_argument, read_tables, sweeps_of
from calibrate import calibrate

from tuner.cost.calibration import Calibration, fitted
from tuner.cost.cases import Case, case_of_row
from tuner.cost.engines import NANOTRON_LOCKSTEP_S, Engine
from tuner.cost.forecast import Accuracy, Forecast, scores_of
from tuner.study.replay import replay_sweep
from tuner.tables.rows import Row

TRIALS, SEEDS = 30, 5
OURS, HELD_OUT = "tune", "tune, held out"
STRANGER, NO_LOCKSTEP = "tune, stranger", "tune, usual lockstep"
PEERS = {"model only": _peers.model_only, "FlagScale": _peers.flagscale, "Paddle": _peers.paddle}
USE_OUR_MODELS = ("model only", "FlagScale")
PLOTTED = {
    STRANGER: "tune, unknown trainer",
    OURS: "tune, known trainer",
    "FlagScale": "FlagScale",
    **{name: name for name in ("Paddle", "Optuna's TPE", "random")},
}
AT_MOST = {"trials to 98%": 3.0, "stop": 7}
AT_LEAST = {"after 1": 0.8, "after 3": 0.96, "at stop": 0.99, "worst at stop": 0.9}
PREDICTION_AT_MOST = {"time_error": 0.1}
PREDICTION_AT_LEAST = {"fit_called_fit": 0.97, "oom_called_oom": 0.85}


@dataclass(frozen=True)
class Curve:
    shares: list[float]  # of the sweep's best throughput, found after each trial
    stop: int | None


def is_scored(sweep: list[Row]) -> bool:
    """It has rows enough to search, and no lone lucky timing far above the rest."""
    speeds = sorted((row.rate for row in sweep if row.rate), reverse=True)
    is_lucky = len(speeds) >= 20 and speeds[1] < 0.75 * speeds[0]
    return len(sweep) >= 20 and len(speeds) >= 3 and not is_lucky


def with_usual_lockstep(calibration: Calibration) -> Calibration:
    """Undoes nanotron's own `lockstep_s`, to show what that one constant is worth."""
    own = calibration.of("nanotron")
    lockstep = own.scales["lockstep"] * Engine().lockstep_s / NANOTRON_LOCKSTEP_S
    usual = own.model_copy(update={"scales": own.scales | {"lockstep": lockstep}})
    return calibration.model_copy(update={"trainers": calibration.trainers | {"nanotron": usual}})


def curves_of(rows: list[Row], held_out: Calibration) -> dict[str, list[Curve]]:
    rows = random.Random(0).sample(rows, len(rows))  # a table may be sorted by its results
    cases, best = [case_of_row(row) for row in rows], max(row.rate for row in rows)

    def curve(order: list[int], stop: int | None = None) -> Curve:
        shares = [rows[n].rate / best for n in order[:TRIALS]] + [0] * TRIALS
        return Curve(np.maximum.accumulate(shares)[:TRIALS].tolist(), stop)

    strangers = [case_of_row(row.model_copy(update={"framework": "other"})) for row in rows]

    def replayed(
        calibration: Calibration, sampler: str, seed: int = 0, of: list[Case] = cases
    ) -> Curve:
        done = replay_sweep(rows, of, calibration, sampler, seed, TRIALS)
        return curve(list(done.order), done.stop if sampler == "guided" else None)

    layouts, forecast = [case.layout for case in cases], Forecast.of(cases, fitted())
    unknown = Forecast.of(strangers, fitted())
    return {
        STRANGER: [replayed(fitted(), "guided", of=strangers)],
        **{
            f"{name}, stranger": [curve(PEERS[name](rows, layouts, unknown))]
            for name in USE_OUR_MODELS
        },
        OURS: [replayed(fitted(), "guided")],
        HELD_OUT: [replayed(held_out, "guided")],
        NO_LOCKSTEP: [replayed(with_usual_lockstep(fitted()), "guided")],
        **{name: [curve(order(rows, layouts, forecast))] for name, order in PEERS.items()},
        "Optuna's TPE": [replayed(fitted(), "tpe", seed) for seed in range(SEEDS)],
        "random": [replayed(fitted(), "random", seed) for seed in range(SEEDS)],
    }


def figures_of(curves: list[Curve]) -> dict[str, float]:
    shares = np.array([curve.shares for curve in curves])
    figures = {"trials to 98%": 1 + (shares < 0.98).sum(axis=1).mean()}
    figures |= {f"after {count}": shares[:, count - 1].mean() for count in (1, 3, 10)}
    if at_stop := [curve.shares[curve.stop - 1] for curve in curves if curve.stop]:
        figures["stop"] = np.mean([curve.stop for curve in curves])
        figures |= {"at stop": np.mean(at_stop), "worst at stop": min(at_stop)}
    return figures


def misses(
    title: str, figures: dict[str, float], at_most: dict[str, float], at_least: dict[str, float]
) -> list[str]:
    """A figure that these tables cannot give misses nothing."""
    high = {k: most for k, most in at_most.items() if figures.get(k, most) > most}
    low = {k: least for k, least in at_least.items() if figures.get(k, least) < least}
    return [f"{title}: {k} {figures[k]:.3f}, target {target}" for k, target in (high | low).items()]


def predictions(tables: Tables, held_out: dict[str, Calibration]) -> dict[str, dict[str, float]]:
    found = {}
    rows = [row for table in tables.values() for row in table]
    for title, calibrations in (
        ("fitted", dict.fromkeys(tables, fitted())),
        ("held out", held_out),
        ("usual lockstep", dict.fromkeys(tables, with_usual_lockstep(fitted()))),
    ):
        parts = [
            Forecast.of([case_of_row(row) for row in table], calibrations[name])
            for name, table in tables.items()
        ]
        figures = asdict(Accuracy.of(scores_of(rows, Forecast.joined(parts))))
        del figures["memory_error"]  # few tables hold true peaks, and nothing is fitted to them
        found[f"predict, {title}"] = {k: v for k, v in figures.items() if v is not None}
    return found


def plot(curves: dict[str, list[Curve]], path: Path) -> None:
    from matplotlib import rcParams, ticker
    from matplotlib.figure import Figure

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tune", "font.size": 11})
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes, shown = figure.subplots(), 15
    for name, each in curves.items():
        if name in PLOTTED:
            style = {"linewidth": 3, "marker": "o", "zorder": 3} if name == STRANGER else {}
            mean = np.mean([curve.shares[:shown] for curve in each], axis=0)
            axes.plot(range(1, shown + 1), mean, label=PLOTTED[name], **style)
    axes.set_title(f"Replay of published measurements: mean of {len(curves[OURS])} sweeps")
    axes.set(xlabel="trials", ylabel="throughput found, of the sweep's best", ylim=(0.3, 1.02))
    axes.set_xticks(range(1, shown + 1))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False, loc="lower right", ncols=2)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_tables_argument(parser)
    parser.add_argument("--plot", type=Path, metavar="FILE.svg")
    args = parser.parse_args()
    tables = read_tables(args.tables)
    if len(tables) < 2:
        parser.error("give two tables or more, so that each can be held out")
    held_out = {name: calibrate({k: v for k, v in tables.items() if k != name}) for name in tables}
    curves = defaultdict(list)
    for name, rows in tables.items():
        for sweep in filter(is_scored, sweeps_of(rows)):
            for procedure, each in curves_of(sweep, held_out[name]).items():
                curves[procedure] += each
    if not curves:
        parser.error("no sweep in these tables has 20 rows")
    figures = {name: figures_of(each) for name, each in curves.items()}
    print(f"{len(curves[OURS])} sweeps".ljust(21), *(f"{name:>14}" for name in figures[OURS]))
    for name, each in figures.items():
        print(f"{name:21}", *(f"{figure:14.3f}" for figure in each.values()))
    predicted = predictions(tables, held_out)
    for title, each in predicted.items():
        print(f"{title}:", *(f"{name} {figure:.3f}" for name, figure in each.items()))
    if args.plot:
        plot(curves, args.plot)
    missed = [
        m for name in (OURS, HELD_OUT) for m in misses(name, figures[name], AT_MOST, AT_LEAST)
    ]
    for title in ("predict, fitted", "predict, held out"):
        missed += misses(title, predicted[title], PREDICTION_AT_MOST, PREDICTION_AT_LEAST)
    for miss in missed:
        print(f"missed: {miss}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
