"""Where a knob's value goes in a command."""

import re
import shlex

# {name}, or {name?text} for text that appears only while the knob is on. ${NAME} is a shell's.
PLACEHOLDER = re.compile(r"(?<!\$)\{([a-z_]+)(?:\?([^{}]*))?\}")
_KEPT_SPACE = "\udfff"  # half a character, which no text holds


def split_words(line: str) -> list[str]:
    """As a shell does, except that a placeholder stays whole."""
    line = PLACEHOLDER.sub(lambda m: m[0].replace(" ", _KEPT_SPACE), line.replace("\\\n", " "))
    return [word.replace(_KEPT_SPACE, " ") for word in shlex.split(line)]


def words_of(filled: str, word: str) -> list[str]:
    """What `word` has become. A switch that stood alone gives its text's words, or none."""
    whole = PLACEHOLDER.fullmatch(word)
    return filled.split() if whole and whole[2] is not None and filled != word else [filled]
