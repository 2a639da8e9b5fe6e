"""The commands that use the cost models and no device."""

import json
from collections import defaultdict
from pathlib import Path

import typer

from tuner.api.declaring import OUTPUT, SEARCH
from tuner.api.options import PlanOptions, RunOptions
from tuner.cli.display.console import console, notify, say, seconds, show_table
from tuner.cli.options import HARDWARE, JSON, TABLE
from tuner.errors import InputError

_ACCURACY_LABELS = {
    "time_error": "Median error in step time, of runs with half their sweep's best speed or more",
    "memory_error": "Median error in peak memory",
    "fit_called_fit": "Runs that fitted and were predicted to",
    "oom_called_oom": "Runs that ran out of memory and were predicted to",
}


def plan(
    options: PlanOptions,
    top: int = OUTPUT.count("List this many layouts. Default: 10.", default=10),
    as_json: bool = JSON,
) -> None:
    """Rank layouts by the cost models, and say what a search would cost.

    It shows where the first layout's time and memory go. For example:

    \b
      tune plan llama3-70b --gpus 16-256 --hardware h100-80g
    """
    from pydantic import TypeAdapter

    from tuner.api.planning import plan_of
    from tuner.cli.display import plan as display
    from tuner.cli.display.activity import showing

    if options.rehearse:
        with showing(console(stderr=True), "rehearsing") as activity:
            planned = plan_of(options, activity.say)
    else:
        planned = plan_of(options, notify)
    first = planned.by_count.get(options.gpus[0])
    if as_json:  # several times faster than `json`
        typer.echo(TypeAdapter(object).dump_json(planned.as_dict()))
    elif not planned.by_count:
        say(f"There is no plan for {planned.spec.name}. `tune run` measures its layouts.")
    elif len(options.gpus) > 1 or first is None:
        display.show_scaling(planned)
    elif options.layout:
        display.show_layout(first)
    else:
        display.show_plan(first, top)


def predict(table: Path = TABLE, hardware: str | None = HARDWARE, as_json: bool = JSON) -> None:
    """Predict each row of a table, and show the error where it has results."""
    from tuner.cli.display.runs import read_cases
    from tuner.cost.calibration import fitted
    from tuner.cost.forecast import Accuracy, Forecast

    rows, cases = read_cases(table, hardware)
    forecast = Forecast.of(cases, fitted())
    figures = forecast.step_s.tolist(), forecast.tensors.total.tolist(), forecast.fits.tolist()
    listed = []
    for number, (row, step_s, peak_mib, fits) in enumerate(zip(rows, *figures, strict=True)):
        if as_json:
            line = {"row": number, "step_s": step_s, "mem_alloc_mib": peak_mib, "fits": fits}
            typer.echo(json.dumps(line))
            continue
        time = seconds(step_s), _error(step_s, row.step_s)
        memory = f"{peak_mib:,.0f}", _error(peak_mib, row.mem_alloc_mib), "yes" if fits else "no"
        listed.append([number, cases[number].layout, *time, *memory, row.status])
    if as_json:
        return
    headings = ("row", "layout", "step s", "error", "peak MiB", "error", "fits", "status")
    show_table(headings, listed, "Predicted")
    say(f"Profiles: {', '.join(dict.fromkeys(case.setting.profile.name for case in cases))}")
    accuracy = Accuracy.of(rows, forecast)
    for name, meaning in _ACCURACY_LABELS.items():
        if (figure := getattr(accuracy, name)) is not None:
            say(f"{meaning}: {figure:.1%}")


def _error(predicted: float, measured: float | None) -> str:
    """Formats a prediction's relative error; empty if nothing was measured."""
    return f"{predicted / measured - 1:+.1%}" if measured else ""


def replay(
    table: Path = TABLE,
    trials: int | None = SEARCH.count(
        "Try this many rows of each sweep, even past the search's own stop. Default: until it "
        "stops."
    ),
    sampler: str = RunOptions.sampler,
    seed: int = RunOptions.seed,
    hardware: str | None = HARDWARE,
    as_json: bool = JSON,
) -> None:
    """Run the search on a table, whose rows are its layouts and their results."""
    from tuner.cli.display.runs import read_cases
    from tuner.cost.calibration import fitted
    from tuner.study.replay import replay_sweep

    rows, cases = read_cases(table, hardware, will_learn=True)
    sweeps = defaultdict(list)
    for number, row in enumerate(rows):
        if row.step_s is None and row.status not in ("oom", "failed"):
            raise InputError(
                f"{table}: row {number} has no result to replay. "
                "Give it a step_s, or the status oom or failed."
            )
        sweeps[row.sweep].append(number)
    listed = []
    for name, members in sweeps.items():
        own_rows, own_cases = [rows[n] for n in members], [cases[n] for n in members]
        done = replay_sweep(own_rows, own_cases, fitted(), sampler, seed, trials)
        order = [members[place] for place in done.order]
        if as_json:
            line = {"sweep": name, "order": order, "stop": done.stop, "reason": done.reason}
            typer.echo(json.dumps(line))
        fastest = max(order[: done.stop], key=lambda number: rows[number].rate)
        speed, best = rows[fastest].rate, max(row.rate for row in own_rows)
        layout = f"row {fastest}: {cases[fastest].layout}" if speed else "none that ran"
        share = f"{speed / best:.1%}" if best else ""
        listed.append([name, len(members), done.stop, layout, share])
    if not as_json:
        show_table(("sweep", "rows", "stop", "layout", "of the best"), listed, "Replayed")
