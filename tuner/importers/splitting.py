"""Splits pasted text into lines, and a line into cells that are free of markup."""

import csv
import html
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tuner.importers.numbers import OTHER_UNIT, UNIT

SPACE = " "
SEPARATORS = ("|", "\t", ";", ",", SPACE)
GAP = re.compile(r"\s{2,}")  # between aligned columns

_BLANK = re.compile(r"[\s|:;,.+=\"`\u2500-\u257f-]*")  # a blank line, a rule or an empty row
_POLARS_TYPES = re.compile(r"(?:\| (?:[iuf]\d\d|str|bool|cat|null) +)+\|")
_MARKDOWN_RULE = re.compile(r"(?=.*\|)(?=.*-)[\s|:>-]+")
_OPEN_QUOTE = re.compile(r'(?:^|[,;\t])"(?:[^"]|"")*$')
_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\ufeff\u200b\ufe0f]")
# Full-width digits, letters and signs as ASCII. The comma and the semicolon stay, or they would
# split cells; and NFKC would turn a power into one more digit.
_TO_ASCII = {
    code: code - 0xFEE0 for code in range(0xFF01, 0xFF5C) if chr(code - 0xFEE0) not in ',;"'
}
_TO_ASCII |= str.maketrans("\xa0\u3000\u066b\u2502\u2503\u2551\u2506", "  .||||")
_LONGEST_LINE = 20_000
_LINES_IN_A_CELL = 50
_WORD = re.compile(r'"(?:[^"]|"")*"(?!\S)|\([^()]*\)(?!\S)|\S+')
AFTER_A_NUMBER = re.compile(rf"(?i){UNIT}|{OTHER_UNIT}|[BM]")
_JOINERS = ("/", "+", "\xb1")
_MARKUP = [
    (re.compile(rf"(?<!\\){pattern}"), text)
    for pattern, text in (
        (r"\[([^\[\]]*)\]\([^()]*\)", r"\1"),
        (r"(?<!\d)(\*\*|`)(.{1,200}?)\1(?!\d)", r"\2"),
        (r"^\s*~~[^~]*~~\s*$", "-"),  # a blank would repeat the row above
        (r"~~[^~]*~~", ""),
        (r"<br ?/?>", "  "),  # one space could join two numbers as thousands
        (r"<sup>([^<]*)</sup>", r"^\1"),
        (r"</?(?:a|b|i|u|em|strong|code|span|font|div|center)\b[^<>]*>", ""),
    )
]
_ESCAPED = re.compile(r"\\([^\w\s]|_)|&#?\w{1,8};")


class Line(NamedTuple):
    """A line of text that has content."""

    number: int
    text: str
    opens_a_table: bool = False  # True if its form shows that it is a header, whatever it says


def as_markdown(numbers: Iterable[int], grid: Iterable[Iterable[str]]) -> list[Line]:
    """Returns the lines of a table that `split` gives these cells for. The first is its header."""
    rows = (" | ".join(re.sub(r"[^\w\s]", r"\\\g<0>", cell) for cell in row) for row in grid)
    numbered = enumerate(zip(numbers, rows, strict=True))
    return [Line(number, f"| {row} |", place == 0) for place, (number, row) in numbered]


def lines_in(text: str) -> Iterator[Line]:
    """Yields the lines that have content, cleaned up. A quoted cell may join several."""
    raw = [line[:_LONGEST_LINE] for line in re.split(r"\r\r\n|\r\n|\r|\n", text)]
    place = 0
    while place < len(raw):
        length = 1
        if raw[place].count('"') % 2 and _OPEN_QUOTE.search(raw[place]):
            later = enumerate(raw[place + 1 : place + _LINES_IN_A_CELL], 2)
            length = next((n for n, line in later if line.count('"') % 2), 1)
        line = " ".join(raw[place : place + length])
        line = re.sub(r"^(> ?)+", "", _CONTROL.sub("", line).translate(_TO_ASCII))
        if not (_BLANK.fullmatch(line) or _POLARS_TYPES.fullmatch(line)):
            above, below = raw[place - 1] if place else "", "".join(raw[place + 1 : place + 2])
            is_ruled = not re.search(r"[|+]", above) and _MARKDOWN_RULE.fullmatch(below)
            yield Line(place + 1, line, bool(is_ruled))
        place += length


def split(line: str, separator: str) -> list[str]:
    """Splits a line into cells at `separator`, respecting quotes and Markdown."""
    if separator == SPACE:
        return _words(line)
    if separator == "|" and "|" not in line:  # a later row of aligned columns
        cells = GAP.split(line.strip())
    elif separator == "|" and '"' not in line.lstrip("| ")[:1]:
        inner = re.sub(r"^\s*\||(?<!\\)\|\s*$", "", line)
        cells = [_without_markup(cell) for cell in re.split(r"(?<!\\)\|", inner)]
    else:
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        except csv.Error:
            cells = [line]
    return [cell.strip() for cell in cells]


def _without_markup(cell: str) -> str:
    """Returns the text that a cell of Markdown shows."""
    for markup, text in _MARKUP:
        cell = markup.sub(text, cell)
    cell = _ESCAPED.sub(lambda found: found[1] or html.unescape(found[0]), cell)
    return cell.replace("\xa0", " ")


def _words(line: str) -> list[str]:
    """Splits a line at spaces.

    A unit stays with its number, a bracket with the word before it, and a sign joins two words.
    """
    cells: list[str] = []
    for word in _WORD.findall(line):
        last = cells[-1] if cells else ""
        has_number = bool(re.search(r"(?i)(?:[\d.-]|oom)$", last))
        is_joined = word in _JOINERS or last.partition(" ")[2].endswith(_JOINERS) or word[0] == "("
        if cells and (is_joined or (has_number and AFTER_A_NUMBER.fullmatch(word))):
            cells[-1] += f" {word}"
        else:
            is_quoted = len(word) > 1 and word[0] == word[-1] == '"'
            cells.append(word[1:-1].replace('""', '"') if is_quoted else word)
    return cells
