"""A study, for people to read."""

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from tuner.records import Trial
from tuner.results.formats import to_json
from tuner.results.standings import Standings
from tuner.store.folder import StudyFolder


def console(*, stderr: bool = False) -> Console:
    """Prints text as it is: no markup, and no breaks put into a path or a command."""
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not made.is_terminal:
        made.width = 200
    return made


def verdict(trial: Trial, folder: StudyFolder) -> str:
    if trial.result is None:
        return "running"
    if trial.measurement:
        return str(trial.measurement)
    if trial.state == "pruned":
        return f"pruned, out of memory ({trial.outcome})"
    log = folder.log_of(trial)
    return f"failed ({trial.outcome}): {trial.result.cause}" + (f"\n    log: {log}" if log else "")


def show_standings(standings: Standings, folder: StudyFolder, as_json: bool) -> None:
    if as_json:
        typer.echo(to_json(standings, folder))
        return
    out = console()
    if standings.ranked:
        out.print(_ranking(standings), soft_wrap=False)
    for trial in standings.trials:
        if trial.measurement is None:
            out.print(f"Trial {trial.number}, {trial.layout}: {verdict(trial, folder)}")
    if best := standings.best:
        out.print(f"Best: {best.trial.layout} (trial {best.trial.number})", style="bold")
        out.print(f"Measured: {best.measurement}")
    else:
        out.print("No layout has run.")


def _ranking(standings: Standings) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("rank", "trial", "layout", "step s", "tokens/s", "peak MiB"):
        is_layout = heading == "layout"
        table.add_column(heading, justify="left" if is_layout else "right", no_wrap=not is_layout)
    for place, each in enumerate(standings.ranked, 1):
        measured = each.measurement
        table.add_row(
            str(place),
            str(each.trial.number),
            f"{each.trial.layout}{'' if each.is_eligible else ' (outside the present space)'}",
            f"{measured.step_s:#.4g}",
            f"{measured.tokens_per_s:,.0f}",
            "" if measured.mem_alloc_mib is None else f"{measured.mem_alloc_mib:,.1f}",
        )
    return table
