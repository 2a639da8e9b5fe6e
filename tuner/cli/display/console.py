"""How the commands print sentences and tables. Rich is slow to load, so `--help` goes without."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from tuner.errors import InputError

if TYPE_CHECKING:
    from rich.console import Console

_COMMAND = re.compile(r"`[^`]*`|(?<=: )tune [a-z].*")  # stays on one line, to be copied
_LONG_TABLE = 500  # rows; Rich takes most of a millisecond to lay out each
_HELD_SPACE = "\0"
_TEXT_COLUMNS = (
    "layout",
    "sweep",
    "case",
    "build",
    "change",
    "part",
)  # all others are aligned right


def console(*, stderr: bool = False) -> "Console":
    """Returns a console that prints text as it is: no markup, no breaks in paths or commands."""
    from rich.console import Console

    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not made.is_terminal:
        made.width = 200
    return made


def say(text: str, style: str | None = None, out: "Console | None" = None) -> None:
    """Prints sentences: wrapped on a terminal, and as they are in a file or a pipe."""
    out = out or console()
    out.print(wrapped(text, out.width) if out.file.isatty() else text, style=style)


def notify(text: str) -> None:
    """Prints a notice, apart from a command's result."""
    say(text, out=console(stderr=True))


def wrapped(text: str, columns: int) -> str:
    """Breaks long lines between words, and keeps their indent. No path or command is broken."""

    def lines_of(line: str) -> str:
        held = _COMMAND.sub(lambda command: command[0].replace(" ", _HELD_SPACE), line)
        indent = line[: len(line) - len(line.lstrip(" "))]
        return textwrap.fill(
            held, columns, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        ).replace(_HELD_SPACE, " ")

    return "\n".join(lines_of(line) if len(line) > columns else line for line in text.split("\n"))


def show_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], title: str = "", caption: str = ""
) -> None:
    """Prints a table. A cell that is None or missing is blank, and a column of such is left out."""
    from rich import box
    from rich.table import Table

    columns: list[Any] = list(zip_longest(headings, *rows))
    columns = [each for each in columns if any(cell is not None for cell in each[1:])]
    if columns and len(columns[0]) > _LONG_TABLE:
        _show_unwrapped(columns, title, caption)
        return
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, title=title, caption=caption)
    table.title_justify = table.caption_justify = "left"
    for heading, *_ in columns:
        is_text = heading in _TEXT_COLUMNS
        table.add_column(
            heading, justify="left" if is_text else "right", no_wrap=not is_text, overflow="fold"
        )
    for row in list(zip(*columns, strict=True))[1:]:
        table.add_row(*(None if cell is None else printable(str(cell)) for cell in row))
    console().print(table, soft_wrap=False)


def _show_unwrapped(columns: Sequence[Sequence[object]], title: str, caption: str) -> None:
    """Prints columns that begin with their headings, each as wide as its widest cell."""
    from rich.cells import cell_len

    padded = []
    for column in columns:
        cells = ["" if cell is None else printable(str(cell)) for cell in column]
        width, pad = (
            max(map(cell_len, cells)),
            str.ljust if cells[0] in _TEXT_COLUMNS else str.rjust,
        )
        padded.append([pad(cell, width + len(cell) - cell_len(cell)) for cell in cells])
    heading, *rows = (" " + "   ".join(cells) for cells in zip(*padded, strict=True))
    typer.echo("\n".join([title, "", heading, " " + "-" * (len(heading) - 1), *rows, caption]))


def printable(text: str) -> str:
    """Replaces unprintable characters, so that a file's text cannot control the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def seconds(value: float) -> str:
    """Formats seconds with four significant digits, or as a whole number from 1,000 up."""
    return f"{value:,.0f}" if value >= 999.95 else f"{value:#.4g}"


def write_new(path: Path, text: str) -> None:
    """Writes a new file for -o, and refuses to replace one."""
    try:
        with path.open("x", encoding="utf-8", errors="surrogateescape") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"-o: {path} exists. Give another name, or remove it.") from None
