"""Sentences on a terminal, which would otherwise break its lines in the middle of a word."""

import os
import re
import sys
import textwrap
from contextlib import suppress

import typer

_COMMAND = re.compile(r"`[^`]*`|(?<=: )tune [a-z].*")  # stays on one line, to be copied
_HELD_SPACE = "\0"


def wrapped(text: str, columns: int) -> str:
    """Breaks long lines between words, and keeps their indent. No path or command is broken."""

    def lines_of(line: str) -> str:
        held = _COMMAND.sub(lambda command: command[0].replace(" ", _HELD_SPACE), line)
        indent = line[: len(line) - len(line.lstrip(" "))]
        return textwrap.fill(
            held, columns, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        ).replace(_HELD_SPACE, " ")

    return "\n".join(lines_of(line) if len(line) > columns else line for line in text.split("\n"))


def echo(text: str, *, err: bool = False) -> None:
    """Prints sentences: wrapped on a terminal, and as they are in a file or a pipe."""
    stream = sys.stderr if err else sys.stdout
    columns = 0
    with suppress(AttributeError, OSError):  # it is closed, or is no terminal
        columns = os.get_terminal_size(stream.fileno()).columns
    typer.echo(wrapped(text, columns) if columns else text, err=err)


def notify(text: str) -> None:
    """Prints a notice, apart from a command's result."""
    echo(text, err=True)
