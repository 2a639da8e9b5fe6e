"""Text as a shell's word, in which each secret is read from its variable."""

import shlex

from tuner.trainers.secrets import REFERENCE


def quote(text: str, variable_prefix: str = "") -> str:
    parts = REFERENCE.split(text)  # text and names, in turn
    words = (
        f'"${{{variable_prefix}{part}}}"' if place % 2 else shlex.quote(part)
        for place, part in enumerate(parts)
        if part
    )
    return "".join(words) or "''"
