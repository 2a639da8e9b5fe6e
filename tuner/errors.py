"""Errors that the user can act on. Each message says what is wrong and what to do."""

import difflib
from collections.abc import Iterable


class TuneError(Exception):
    exit_status = 1


class InputError(TuneError):
    """Bad input, or not enough devices."""

    exit_status = 2


def suggest(word: str, choices: Iterable[str]) -> str:
    known = sorted(choices)
    if close := difflib.get_close_matches(word, known, n=1):
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(known)}."
