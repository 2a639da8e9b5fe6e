"""The commands that use the cost models and no device."""

import json
from collections import defaultdict
from typing import Annotated

import typer

from tuner.cli import options
from tuner.cli.display.prose import notify
from tuner.cli.options import CLUSTER, JOB, OUTPUT, SEARCH, TRAINER, count, option
from tuner.errors import InputError

_ACCURACY_LABELS = {
    "time_error": "Median error in step time, of runs with half their sweep's best speed or more",
    "memory_error": "Median error in peak memory",
    "fit_called_fit": "Runs that fitted and were predicted to",
    "oom_called_oom": "Runs that ran out of memory and were predicted to",
}


def plan(
    context: typer.Context,
    gpus: Annotated[
        str,
        option(
            JOB,
            "N",
            "Give the number of devices. Several counts, as in 8,24, or 8-256 by doubling, show "
            "how few will do and what more would buy.",
        ),
    ],
    hardware: Annotated[
        str,
        option(
            CLUSTER, "NAME", "Name the devices' profile, such as a100-80g or h100-80g, or its file."
        ),
    ],
    spec: options.OptionalSpec = None,
    gbs: options.Gbs = None,
    seq: options.Seq = None,
    gpus_per_node: Annotated[
        int | None, count(CLUSTER, "Put this many ranks on every node. Default: the profile's.")
    ] = None,
    memory: Annotated[
        str | None,
        option(CLUSTER, "SIZE", "Cap each rank's memory, as in 16GiB. Default: no cap."),
    ] = None,
    trainer: Annotated[
        str | None,
        option(
            TRAINER,
            "NAME",
            "Plan by this trainer's rules and costs, such as megatron-lm's, with no command. "
            "Default: the built-in trainer, or megatron-lm for a model that it cannot train.",
        ),
    ] = None,
    capture: options.Capture = False,
    allow_network: options.AllowNetwork = False,
    no_sandbox: options.NoSandbox = False,
    no_ask: options.NoAsk = False,
    only: options.Only = None,
    keep_checkpoints: options.KeepCheckpoints = False,
    no_switches: options.NoSwitches = False,
    rehearse: Annotated[
        int | None,
        count(
            SEARCH,
            "Check the memory of the N likeliest layouts with lone ranks on this machine, and rank "
            "again. It takes one count of --gpus.",
        ),
    ] = None,
    layout: Annotated[
        str | None,
        option(
            OUTPUT,
            "WORDS",
            "Explain one layout: the rules that it breaks, or its time and memory. Write it as "
            "tune prints it, or as tp=4,pp=8,recompute=full.",
        ),
    ] = None,
    top: Annotated[int, count(OUTPUT, "List this many layouts. Default: 10.")] = 10,
    as_json: options.Json = False,
) -> None:
    """Rank layouts by the cost models, and say what a search would cost.

    It shows where the first layout's time and memory go. For example:

    \b
      tune plan llama3-70b --gpus 16-256 --hardware h100-80g
    """
    from pydantic import TypeAdapter

    from tuner.api.options import PlanOptions
    from tuner.api.planning import plans_as_dict, plans_of
    from tuner.cli.display import plan as display

    asked = options.given(context, PlanOptions)
    if rehearse:
        from tuner.cli.display.activity import showing
        from tuner.cli.display.console import console

        with showing(console(stderr=True), "rehearsing") as activity:
            loaded, plans = plans_of(asked, activity.say)
    else:
        loaded, plans = plans_of(asked, notify)
    first = plans[asked.counts[0]]
    if as_json:  # several times faster than `json`
        typer.echo(TypeAdapter(object).dump_json(plans_as_dict(plans)))
    elif len(plans) > 1 or first is None:
        display.show_scaling(plans, loaded)
    elif layout:
        display.show_layout(first)
    else:
        display.show_plan(first, top)


def predict(
    table: options.TableArgument,
    hardware: options.OtherHardware = None,
    as_json: options.Json = False,
) -> None:
    """Predict each row of a table, and show the error where it has results."""
    from tuner.cli.display.console import console, seconds
    from tuner.cli.display.console import table as new_table
    from tuner.cli.display.runs import read_cases
    from tuner.cost.calibration import fitted
    from tuner.cost.forecast import Accuracy, Forecast

    rows, cases = read_cases(table, hardware)
    forecast = Forecast.of(cases, fitted())
    figures = forecast.step_s.tolist(), forecast.tensors.total.tolist(), forecast.fits.tolist()
    predicted = list(enumerate(zip(*figures, strict=True)))
    if as_json:
        for number, (step_s, peak_mib, fits) in predicted:
            line = {"row": number, "step_s": step_s, "mem_alloc_mib": peak_mib, "fits": fits}
            typer.echo(json.dumps(line))
        return
    listed = new_table(
        "row", "layout", "step s", "error", "peak MiB", "error", "fits", "status", title="Predicted"
    )
    for number, (step_s, peak_mib, fits) in predicted:
        row = rows[number]
        listed.add_row(
            *(str(number), str(cases[number].layout)),
            *(seconds(step_s), _error(step_s, row.step_s)),
            *(f"{peak_mib:,.0f}", _error(peak_mib, row.mem_alloc_mib)),
            *("yes" if fits else "no", row.status),
        )
    out, accuracy = console(), Accuracy.of(rows, forecast)
    out.print(listed, soft_wrap=False)
    out.print(f"Profiles: {', '.join(dict.fromkeys(case.setting.profile.name for case in cases))}")
    for name, meaning in _ACCURACY_LABELS.items():
        if (figure := getattr(accuracy, name)) is not None:
            out.print(f"{meaning}: {figure:.1%}")


def _error(predicted: float, measured: float | None) -> str:
    """Formats a prediction's relative error; empty if nothing was measured."""
    return f"{predicted / measured - 1:+.1%}" if measured else ""


def replay(
    table: options.TableArgument,
    trials: Annotated[
        int | None,
        count(
            SEARCH,
            "Try this many rows of each sweep, even past the search's own stop. Default: until it "
            "stops.",
        ),
    ] = None,
    sampler: options.Sampler = "guided",
    seed: options.Seed = 0,
    hardware: options.OtherHardware = None,
    as_json: options.Json = False,
) -> None:
    """Run the search on a table, whose rows are its layouts and their results."""
    from tuner.cli.display.console import console
    from tuner.cli.display.console import table as new_table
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
    listed = new_table("sweep", "rows", "stop", "layout", "of the best", title="Replayed")
    for name, members in sweeps.items():
        own_rows, own_cases = [rows[n] for n in members], [cases[n] for n in members]
        done = replay_sweep(own_rows, own_cases, fitted(), sampler.lower(), seed, trials)
        order = [members[place] for place in done.order]
        if as_json:
            line = {"sweep": name, "order": order, "stop": done.stop, "reason": done.reason}
            typer.echo(json.dumps(line))
        fastest = max(order[: done.stop], key=lambda number: rows[number].rate)
        speed, best = rows[fastest].rate, max(row.rate for row in own_rows)
        layout = f"row {fastest}: {cases[fastest].layout}" if speed else "none that ran"
        share = f"{speed / best:.1%}" if best else ""
        listed.add_row(name, str(len(members)), str(done.stop), layout, share)
    if not as_json:
        console().print(listed, soft_wrap=False)
