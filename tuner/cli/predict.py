import json

import typer

from tuner.cli.options import Json, OtherHardware, TableArgument

_FIGURES = {
    "time_error": "Median error in step time, of runs with half their sweep's best speed or more",
    "memory_error": "Median error in peak memory",
    "fit_called_fit": "Runs that fitted and were predicted to",
    "oom_called_oom": "Runs that ran out of memory and were predicted to",
}


def predict(table: TableArgument, hardware: OtherHardware = None, as_json: Json = False) -> None:
    """Predict each row of a table, and show the error where it has results."""
    from tuner.cli import output
    from tuner.cli.table_input import read_cases
    from tuner.predict.accuracy import Accuracy
    from tuner.predict.calibration import fitted
    from tuner.predict.forecast import Forecast

    rows, cases = read_cases(table, hardware)
    forecast = Forecast.of(cases, fitted())
    figures = forecast.step_s.tolist(), forecast.tensors.total.tolist(), forecast.fits.tolist()
    predicted = list(enumerate(zip(*figures, strict=True)))
    if as_json:
        for number, (step_s, peak_mib, fits) in predicted:
            line = {"row": number, "step_s": step_s, "mem_alloc_mib": peak_mib, "fits": fits}
            typer.echo(json.dumps(line))
        return
    listed = output.table(
        "row", "layout", "step s", "error", "peak MiB", "error", "fits", "status", title="Predicted"
    )
    for number, (step_s, peak_mib, fits) in predicted:
        row = rows[number]
        listed.add_row(
            *(str(number), str(cases[number].layout)),
            *(output.seconds(step_s), _error(step_s, row.step_s)),
            *(f"{peak_mib:,.0f}", _error(peak_mib, row.mem_alloc_mib)),
            *("yes" if fits else "no", row.status),
        )
    out, accuracy = output.console(), Accuracy.of(rows, forecast)
    out.print(listed, soft_wrap=False)
    out.print(f"Profiles: {', '.join(dict.fromkeys(case.setting.profile.name for case in cases))}")
    for name, meaning in _FIGURES.items():
        if (figure := getattr(accuracy, name)) is not None:
            out.print(f"{meaning}: {figure:.1%}")


def _error(predicted: float, measured: float | None) -> str:
    return f"{predicted / measured - 1:+.1%}" if measured else ""
