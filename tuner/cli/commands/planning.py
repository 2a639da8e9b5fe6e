"""The commands that use the cost models and no device."""

import json
from collections import defaultdict
from itertools import count, islice
from pathlib import Path

import typer

from tuner.api.declaring import OUTPUT, SEARCH
from tuner.api.options import PlanOptions, RunOptions
from tuner.cli.display.console import say, seconds, show_table
from tuner.cli.options import HARDWARE, JSON, TABLE
from tuner.errors import InputError

_PAGE_ROWS = 5000  # predicted and printed at a time, which bounds the memory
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

    with showing("planning") as activity:
        planned = plan_of(options, activity.say)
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
    from tuner.cli.display.runs import read_rows
    from tuner.cost.calibration import fitted
    from tuner.cost.cases import case_of_row
    from tuner.cost.forecast import Accuracy, Forecast, scores_of
    from tuner.spec.profile import load_profile

    profile = load_profile(hardware) if hardware else None
    unread, numbers = read_rows(table, profile), count()
    scores, profiles = [], dict[str, None]()
    while rows := list(islice(unread, _PAGE_ROWS)):
        cases = [case_of_row(row, profile) for row in rows]
        forecast = Forecast.of(cases, fitted())
        steps_s, peaks_mib = forecast.step_s.tolist(), forecast.tensors.total.tolist()
        if as_json:
            for step_s, peak_mib, fits in zip(
                steps_s, peaks_mib, forecast.fits.tolist(), strict=True
            ):
                line = {"step_s": step_s, "mem_alloc_mib": peak_mib, "fits": fits}
                typer.echo(json.dumps({"row": next(numbers)} | line))
            continue
        listed = []
        for n, score in enumerate(scores_of(rows, forecast)):
            time = seconds(steps_s[n]), _error(score.time_error)
            memory = (
                f"{peaks_mib[n]:,.0f}",
                _error(score.memory_error),
                "yes" if score.fits else "no",
            )
            listed.append([next(numbers), cases[n].layout, *time, *memory, rows[n].status])
            scores.append(score)
        headings = ("row", "layout", "step s", "error", "peak MiB", "error", "fits", "status")
        show_table(headings, listed, "Predicted")
        profiles |= dict.fromkeys(case.setting.profile.name for case in cases)
    if as_json:
        return
    say(f"Profiles: {', '.join(profiles)}")
    accuracy = Accuracy.of(scores)
    for name, meaning in _ACCURACY_LABELS.items():
        if (figure := getattr(accuracy, name)) is not None:
            say(f"{meaning}: {figure:.1%}")


def _error(share: float | None) -> str:
    """Formats a prediction's relative error; empty if nothing was measured."""
    return "" if share is None else f"{share:+.1%}"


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
    from tuner.cli.display.runs import read_rows
    from tuner.cost.calibration import fitted
    from tuner.cost.cases import case_of_row
    from tuner.spec.profile import load_profile
    from tuner.study.replay import replay_sweep

    profile = load_profile(hardware) if hardware else None
    rows = list(read_rows(table, profile, will_learn=True))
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
        own_rows = [rows[n] for n in members]
        cases = {n: case_of_row(rows[n], profile) for n in members}
        done = replay_sweep(own_rows, list(cases.values()), fitted(), sampler, seed, trials)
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
