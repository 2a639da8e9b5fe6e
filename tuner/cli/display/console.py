"""Helpers with which the commands print text and write files."""

from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table

from tuner.cli.display.prose import wrapped
from tuner.errors import InputError
from tuner.spec.schema import BUILT_IN


class _Console(Console):
    """Wraps sentences on a terminal. Rich's own wrapping would break paths and commands."""

    def print(self, *objects: Any, **style: Any) -> None:
        if self.file.isatty():
            objects = tuple(wrapped(x, self.width) if isinstance(x, str) else x for x in objects)
        super().print(*objects, **style)


def console(*, stderr: bool = False) -> Console:
    """Returns a console that prints text as it is: no markup, no breaks in paths or commands."""
    made = _Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not made.is_terminal:
        made.width = 200
    return made


def table(*headings: str, title: str | None = None) -> Table:
    """Returns an empty table, with the text columns aligned left and all others right."""
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False, title=title, title_justify="left")
    for heading in headings:
        is_text = heading in ("layout", "sweep", "case", "build", "change")
        justify: JustifyMethod = "left" if is_text else "right"
        made.add_column(heading, justify=justify, no_wrap=not is_text, overflow="fold")
    return made


def printable(text: str) -> str:
    """Replaces unprintable characters, so that a file's text cannot control the terminal."""
    return "".join(each if each.isprintable() else " " for each in text)


def trainer_name(kind: str) -> str:
    """Names a trainer in a sentence, where the built-in one's `trials` would be misread."""
    return "the built-in trainer" if kind == BUILT_IN else kind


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
