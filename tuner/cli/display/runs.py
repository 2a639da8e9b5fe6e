"""Reading runs with a notice for each that is skipped, and printing them."""

from collections.abc import Sequence
from pathlib import Path

import typer

from tuner.cli.display.console import notify, printable, show_table
from tuner.cost.cases import Case, case_of_row, profile_of_row
from tuner.cost.engines import has_engine
from tuner.errors import InputError
from tuner.importers.checking import ImportedRun, Skipped
from tuner.importers.files import Hints, read_runs
from tuner.spec.profile import FALLBACK_PROFILE, load_profile, profiles
from tuner.tables.reading import read_table
from tuner.tables.rows import Row, Run
from tuner.tables.writing import markdown_table, to_cells, to_csv


def read_and_report_skips(paths: Sequence[Path], hints: Hints) -> list[list[ImportedRun]]:
    """Reads the runs at each path, and reports each skipped row and its reason on stderr."""
    read = [read_runs(path, hints) for path in paths]
    everything = [each for own in read for each in own]
    hints.glossary.refuse_unused(name for each in everything for name in each.headings)
    for skipped in (each for each in everything if isinstance(each, Skipped)):
        verb = "In" if skipped.is_a_notice else "Skipped"
        typer.echo(printable(f"{verb} {skipped}."), err=True)
    found = [[each for each in own if isinstance(each, ImportedRun)] for own in read]
    for path, runs in zip(paths, found, strict=True):
        if not runs:
            raise InputError(
                f"{path} has no run that can be read. Fix what was skipped; "
                "or if it is a log, give a pattern for its step times with --step-time."
            )
    return found


def chosen_format(**asked: bool) -> str | None:
    """Returns the name of the one format flag that is set, as in `csv=True`; None if none is.

    Raises `InputError` if several are.
    """
    chosen = [name for name, is_asked in asked.items() if is_asked]
    if len(chosen) > 1:
        raise InputError(f"give --{chosen[0]} or --{chosen[1]}, not both.")
    return next(iter(chosen), None)


def show_runs(runs: Sequence[Run], form: str | None) -> None:
    """Prints runs in the `form` "csv" or "markdown", and else as a terminal table."""
    if form == "csv":
        typer.echo(to_csv(runs), nl=False)
    elif form == "markdown":
        typer.echo(markdown_table(*to_cells(runs)), nl=False)
    else:
        show_table(*to_cells(runs))


def read_cases(
    path: Path, hardware: str | None, *, will_learn: bool = False
) -> tuple[list[Row], list[Case]]:
    """Reads a CSV table as its rows and, for each, the `Case` that the cost models take as input.

    `hardware` is a profile's name or file, for every row; None looks up each row's GPU. A GPU with
    no profile is refused unless `will_learn` is set: a search learns the device's speed from its
    trials, but a prediction cannot.
    """
    profile = load_profile(hardware) if hardware else None
    rows = read_table(path)
    unknown = [] if profile else [row.gpu for row in rows if profile_of_row(row) is None]
    for gpu in dict.fromkeys(unknown):
        if not will_learn:
            raise InputError(
                f"{path}: gpu: there is no profile for {gpu!r}. Give --hardware with a file of "
                f"its figures, or with the nearest of: {', '.join(profiles())}."
            )
        notify(f"There is no profile for {gpu!r}; starting from {FALLBACK_PROFILE}'s rates.")
    for name in dict.fromkeys(row.framework for row in rows):
        if name and not has_engine(name.lower()):
            notify(f"The trainer {name!r} is not known; using the general constants.")
    return rows, [case_of_row(row, profile) for row in rows]
