"""Finds the few patterns that may match a line, much faster than trying each.

A pattern can only match a line that holds one of its keywords, which are read off the pattern
itself. Both are compared by their shape, which the step lines of a log share.
"""

import re
import string
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import groupby

_LOWER = bytes(range(256)).lower()
_VARYING = string.digits.encode() + bytes(range(128, 256))  # numbers, and a bar's blocks
_TOKEN = re.compile(r"(\\.|\[(?:\\.|[^]\\])+\]|.)([?*+]+|\{[\d,]+\}[?+]?)?")


def shape_of(text: str) -> bytes:
    """Returns the text's ASCII characters in lower case, without the digits."""
    return text.encode(errors="ignore").translate(_LOWER, _VARYING)


def keywords_of(pattern: str) -> list[str]:
    """Returns, for each alternative of a pattern, the longest text that all its matches hold."""
    alternatives, depth = [[""]], 0
    for atom, repeat in _TOKEN.findall(pattern):
        depth += (atom == "(") - (atom == ")")
        is_plain = not atom[1].isalnum() if atom[0] == "\\" else atom[0] not in "()[.^$|"
        if atom == "|" and not depth:
            alternatives.append([""])
        elif is_plain and not depth and not repeat:
            alternatives[-1][-1] += atom[-1]
        else:
            alternatives[-1].append("")
    return [max(runs, key=lambda run: len(shape_of(run))) for runs in alternatives]


class KeywordIndex:
    """Looks up patterns by their keywords."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._keywords = [
            (n, shape_of(word)) for n, each in enumerate(patterns) for word in keywords_of(each)
        ]
        self._any = re.compile(_trie(word for _, word in self._keywords))
        self._beginning_with = cache(
            lambda start: [(n, word) for n, word in self._keywords if word.startswith(start)]
        )

    def candidates(self, shape: bytes) -> list[int]:
        """Returns the positions, in order, of the patterns that may match a line of this shape."""
        starts, at = set[bytes](), 0
        while at <= len(shape) and (start := self._any.search(shape, at)):  # the shortest there
            starts.add(start[0])
            at = start.start() + 1
        keywords = (each for start in starts for each in self._beginning_with(start))
        return sorted({n for n, word in keywords if word in shape})


def _trie(words: Iterable[bytes]) -> bytes:
    """Returns a pattern for any of the words. `re` is slow unless they share their prefixes."""
    ordered = sorted(set(words))
    if len(ordered) == 1 or not ordered[0]:
        return re.escape(ordered[0])
    branches = (
        re.escape(first) + _trie(word[1:] for word in group)
        for first, group in groupby(ordered, lambda word: word[:1])
    )
    return b"(?:" + b"|".join(branches) + b")"
