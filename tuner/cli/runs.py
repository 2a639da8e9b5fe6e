"""What `import`, `compare` and `status` share: reading runs, and writing them out."""

from collections.abc import Sequence
from pathlib import Path

import typer

from tuner.cli import output
from tuner.errors import InputError
from tuner.results.importing import read_runs
from tuner.results.pasting import to_cells
from tuner.tables.checking import Found, Skipped
from tuner.tables.rows import Run
from tuner.tables.writing import markdown_table, to_csv


def read_reporting(path: Path) -> list[Found]:
    """Each row that is skipped goes to stderr, with its line and the reason."""
    read = read_runs(path)
    for skipped in (each for each in read if isinstance(each, Skipped)):
        verb = "In" if skipped.is_a_column else "Skipped"
        typer.echo(output.printable(f"{verb} {skipped}."), err=True)
    if found := [each for each in read if isinstance(each, Found)]:
        return found
    raise InputError(f"{path} has no run that can be read. Mend what was skipped.")


def one_format(**asked: bool) -> str | None:
    chosen = [name for name, is_asked in asked.items() if is_asked]
    if len(chosen) > 1:
        raise InputError(f"give --{chosen[0]} or --{chosen[1]}, not both.")
    return next(iter(chosen), None)


def show_runs(runs: Sequence[Run], form: str | None, title: str | None = None) -> None:
    if form == "csv":
        typer.echo(to_csv(runs), nl=False)
    else:
        show_cells(*to_cells(runs), form, title)


def show_cells(
    headings: Sequence[str], rows: Sequence[Sequence[str]], form: str | None, title: str | None
) -> None:
    if form == "markdown":
        typer.echo(markdown_table(headings, rows), nl=False)
        return
    listed = output.table(*map(output.printable, headings), title=title)
    for row in rows:
        listed.add_row(*map(output.printable, row))
    output.console().print(listed, soft_wrap=False)
