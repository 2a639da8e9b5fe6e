"""Splits a table's text into lines, and a line into cells that are free of markup.

Every command that takes a table reads it through this module and `numbers`.
"""

import csv
import html
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from tuner.tables.numbers import OTHER_UNIT, UNIT
from tuner.tables.rows import UnreadableError

SPACE = " "
SEPARATORS = ("|", "\t", ";", ",", SPACE)
GAP = re.compile(r"\s{2,}")  # between aligned columns
LINES_BEFORE_A_TABLE = 300  # scanning a whole log for a header is slow

_BLANK = re.compile(r"[\s|:;,.+=\"`\u2500-\u257f-]*")  # a blank line, a rule or an empty row
_POLARS_TYPES = re.compile(r"(?:\| (?:[iuf]\d\d|str|bool|cat|null) +)+\|")
_MARKDOWN_RULE = re.compile(r"(?=[\s:>-]*\|)(?=[\s|:>]*-)[\s|:>-]+")
_OPEN_QUOTE = re.compile(r'(?:^|[,;\t]) *"(?:[^"]|"")*$')
_CLOSING_QUOTE = re.compile(r'(?:[^"]|"")*" *(?:[,;\t]|$)')
_ESCAPE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# Full-width digits, letters and signs as ASCII. The comma and the semicolon stay, or they would
# split cells; and NFKC would turn a power into one more digit.
_TO_ASCII: dict[int, int | None] = {
    code: code - 0xFEE0 for code in range(0xFF01, 0xFF5C) if chr(code - 0xFEE0) not in ',;"'
}
_TO_ASCII |= str.maketrans("\xa0\u3000\u066b\u2502\u2503\u2551\u2506", "  .||||")
_TO_ASCII |= dict.fromkeys([*range(9), 0xFEFF, 0x200B, 0xFE0F])  # invisible, so dropped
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


@dataclass(frozen=True)
class HeaderLine:
    """A line, taken as the names of a table's columns."""

    line: int
    separator: str
    names: tuple[str, ...]
    width: int  # in cells, with the blanks at its end

    @classmethod
    def ways(cls, line: Line) -> Iterator[Self]:
        """Yields the line as each separator splits it. The caller picks one by its names."""
        for separator in ("|",) if line.text.lstrip().startswith("|") else SEPARATORS:
            cells = split(line.text, separator) if separator in line.text else []
            named = max((place for place, cell in enumerate(cells, 1) if cell), default=0)
            if named > 1:
                yield cls(line.number, separator, tuple(cells[:named]), len(cells))

    def fitted(self, cells: list[str], figures: Iterable[int]) -> list[str]:
        """Returns a row's cells, one for each name, or raises `UnreadableError`.

        `figures` are the places of the columns that may hold a fraction.
        """
        wanted = len(self.names)
        # A bare decimal comma shifts the row, which is easy to miss if its last cells are blank.
        if self.separator == "," and len(cells) > self.width:
            for pair in (",".join(cells[place : place + 2]) for place in figures):
                if re.match(r"\d+,\d", pair):
                    raise self._misfit(cells, f"If {pair!r} is one number, put it in quotes")
        if len(cells) < wanted or any(cells[wanted:]):
            raise self._misfit(cells, "Check its separators and quotes")
        return cells[:wanted]

    def _misfit(self, cells: list[str], fix: str) -> UnreadableError:
        has = f"the header on line {self.line} has {len(self.names)}"
        return UnreadableError(f"it has {len(cells)} cells, and {has}. {fix}")


def lines_in(text: str) -> Iterator[Line]:
    """Yields the lines that have content, cleaned up. A quoted cell may join several."""
    text = unicodedata.normalize("NFC", _ESCAPE.sub("", text).translate(_TO_ASCII))
    text = re.sub(r"\r(?:\r?\n)?", "\n", text)
    raw = [line[:_LONGEST_LINE] for line in text.split("\n")] + [""]
    place = 0
    while place < len(raw) - 1:
        length = _lines_of_a_row(raw, place) if '"' in raw[place] else 1
        line = " ".join(raw[place : place + length])
        if line.startswith(">"):  # quoted in a reply
            line = re.sub(r"^(> ?)+", "", line)
        if not (_BLANK.fullmatch(line) or _POLARS_TYPES.fullmatch(line)):
            is_ruled = _MARKDOWN_RULE.fullmatch(raw[place + 1])
            yield Line(place + 1, line, bool(is_ruled and not re.search(r"[|+]", raw[place - 1])))
        place += length


def _lines_of_a_row(raw: Sequence[str], place: int) -> int:
    """Counts the lines of the row at `place`. A quote that is never closed joins none."""
    if raw[place].count('"') % 2 and _OPEN_QUOTE.search(raw[place]):
        for length, line in enumerate(raw[place + 1 : place + _LINES_IN_A_CELL], 2):
            if line.count('"') % 2:
                return length if _CLOSING_QUOTE.match(line) else 1
    return 1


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
    return list(map(str.strip, cells))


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
