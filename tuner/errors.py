"""Errors that the user can act on. Each message says what is wrong and what to do."""

import difflib
from collections.abc import Callable, Iterable

Notify = Callable[[str], None]  # takes what the user should know, where the work can go on


class Passing(str):
    """A notice of what tune is busy with: a status line on a terminal, and a line in a log."""


class TuneError(Exception):
    """A failure that the command line prints as a message, with no traceback."""

    exit_status = 1


class InputError(TuneError):
    """The input is bad, or there are not enough devices."""

    exit_status = 2


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a hint for an unknown word: the closest choice, or else all of them."""
    known = sorted(choices)
    if close := difflib.get_close_matches(word, known, n=1):
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(known)}."
