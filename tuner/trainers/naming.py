"""The words in the name of a flag, a key or a variable."""

import re


def words_in_name(name: str) -> list[str]:
    """`--save-dir`, `SAVE_DIR` and `saveDir` all give save and dir. Digits are left out."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
