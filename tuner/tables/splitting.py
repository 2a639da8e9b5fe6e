"""A pasted line as cells."""

import csv
import re

from tuner.tables.headings import heading_of, is_spelt_right
from tuner.tables.numbers import OTHER_UNIT, UNIT

SPACE = " "
SEPARATORS = ("|", "\t", ";", ",", SPACE)
_WORD = re.compile(r'"(?:[^"]|"")*"(?!\S)|\([^()]*\)(?!\S)|\S+')
_AFTER_A_NUMBER = re.compile(rf"(?i){UNIT}|{OTHER_UNIT}|[BM]")
_LONGEST_HEADING = 5  # in words


def split(line: str, separator: str) -> list[str]:
    if separator == SPACE:
        return _words(line)
    if separator == "|" and '"' not in line.lstrip("| ")[:1]:
        inner = re.sub(r"^\s*\||(?<!\\)\|\s*$", "", line)
        cells = [re.sub(r"\\([^\w\s]|_)", r"\1", cell) for cell in re.split(r"(?<!\\)\|", inner)]
    else:
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        except csv.Error:
            cells = [line]
    return [cell.strip() for cell in cells]


def _words(line: str) -> list[str]:
    """A unit stays with its number, a bracket with what it follows, and / and + join two words."""
    cells: list[str] = []
    for word in _WORD.findall(line):
        last = cells[-1] if cells else ""
        has_number = bool(re.search(r"(?i)(?:[\d.-]|oom)$", last))
        is_joined = word in ("/", "+") or last.endswith((" /", " +")) or word.startswith("(")
        if cells and (is_joined or (has_number and _AFTER_A_NUMBER.fullmatch(word))):
            cells[-1] += f" {word}"
        else:
            is_quoted = len(word) > 1 and word[0] == word[-1] == '"'
            cells.append(word[1:-1].replace('""', '"') if is_quoted else word)
    return cells


def phrases(words: list[str]) -> list[str]:
    """A header's words, joined wherever several are one known heading."""
    joined, start = [], 0
    while start < len(words):
        lengths = range(min(_LONGEST_HEADING, len(words) - start), 1, -1)
        texts = {n: " ".join(words[start : start + n]) for n in lengths}
        known = [n for n, text in texts.items() if heading_of(text).field]
        # A guess at a misspelling must not take the next heading's first word.
        length = next((n for n in known if is_spelt_right(texts[n])), max(known, default=1))
        joined.append(" ".join(words[start : start + length]))
        start += length
    return joined
