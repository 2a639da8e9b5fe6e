"""Reading runs with a notice for each that is skipped, and printing them."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain
from pathlib import Path

import typer

from tuner.cli.display.console import notify, printable, show_table
from tuner.cost.cases import profile_of_row
from tuner.cost.engines import has_engine
from tuner.errors import InputError
from tuner.importers.checking import ImportedRun, Skipped
from tuner.importers.files import Hints, read_runs
from tuner.spec.profile import FALLBACK_PROFILE, Profile, profiles
from tuner.tables.reading import rows_in
from tuner.tables.rows import Row, Run
from tuner.tables.writing import markdown_table, to_cells, to_csv


def read_and_report_skips(paths: Sequence[Path], hints: Hints) -> list[list[ImportedRun]]:
    """Reads the runs at each path, and reports each skipped row and its reason on stderr."""
    read = [read_runs(path, hints) for path in paths]
    everything = [each for own in read for each in own]
    hints.glossary.refuse_unused(chain(*dict.fromkeys(each.headings for each in everything)))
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


def read_rows(path: Path, profile: Profile | None, *, will_learn: bool = False) -> Iterator[Row]:
    """Yields a table's rows, and says once which of their GPUs and trainers are not known.

    `profile` is for every row; None looks up each row's GPU. A GPU with no profile is refused
    unless `will_learn` is set: a search learns the device's speed, but a prediction cannot.
    """
    notify_once = cache(notify)
    for row in rows_in(path):
        if not (profile or profile_of_row(row)):
            lack = f"no profile for {row.gpu!r}"
            if not will_learn:
                raise InputError(
                    f"{path}: gpu: there is {lack}. Give --hardware with a file of its figures, "
                    f"or with the nearest of: {', '.join(profiles())}."
                )
            notify_once(f"There is {lack}; starting from {FALLBACK_PROFILE}'s rates.")
        if row.framework and not has_engine(row.framework.lower()):
            notify_once(f"The trainer {row.framework!r} is not known; using the general constants.")
        yield row
