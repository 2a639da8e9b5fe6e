"""Tables as people paste them, amid text. Each row is a run, or is skipped with a reason."""

import re
from collections.abc import Sequence
from itertools import takewhile

from tuner.importers.body import read_body
from tuner.importers.cells import is_a_value
from tuner.importers.checking import ImportedRun, Skipped
from tuner.importers.header import Header
from tuner.importers.headings import Glossary
from tuner.importers.html_tables import with_html_rewritten
from tuner.importers.shapes import reshaped
from tuner.importers.splitting import SEPARATORS, SPACE, Line, lines_in, split
from tuner.importers.timing_lines import read_timings

_LOOK_AHEAD = 6
_LINES_BEFORE_A_TABLE = 300


def read_pasted(
    text: str, file: str, glossary: Glossary | None = None
) -> list[ImportedRun | Skipped]:
    """Reads the tables and timing lines in a text. The result is empty if it has neither.

    `file` is only the name that each result gives as its origin.
    """
    lines, glossary = list(with_html_rewritten(list(lines_in(text)))), glossary or Glossary()
    read = list(read_timings(lines, file))
    lines = [line for line in lines if not re.search("input_shape|Relative.speed:", line.text)]
    tables = _tables(lines[:_LINES_BEFORE_A_TABLE], glossary)  # scanning a whole log is slow
    has_one = any(header and not header.lack for header, _ in tables)
    if has_one and len(lines) > _LINES_BEFORE_A_TABLE:
        tables = _tables(lines, glossary)
    for header, rows in tables:
        if header:
            read += read_body(header, rows, file)
        elif has_one:
            read += [Skipped(file, line.number, "it has no header above it") for line in rows]
    return sorted(read, key=lambda each: each.line or 0)


def _tables(lines: Sequence[Line], glossary: Glossary) -> list[tuple[Header | None, list[Line]]]:
    """Groups the rows into tables, each with its header, or None if it has none."""
    lines = reshaped(lines, glossary)
    tables: list[tuple[Header | None, list[Line]]] = [(None, [])]
    for place, line in enumerate(lines):
        header, rows = tables[-1]
        later = takewhile(
            lambda each: not each.opens_a_table, lines[place + 1 : place + _LOOK_AHEAD]
        )
        is_a_row = header is not None and not line.opens_a_table and header.is_a_row(line.text)
        if header and is_a_row and (rows or not header.lack):
            rows.append(line)
            continue
        found = Header.find(line, [each.text for each in later], glossary, header)
        # Inside a table, a line of words is a row, unless it names the columns plainly.
        is_inside = is_a_row or _continues_markdown(line, rows)
        if found and not (is_inside and (found.lack or found.build_names != [""])):
            tables.append((found, []))
        elif _looks_like_a_row(line.text) or (header and _is_amid_rows(lines, place, header, rows)):
            rows.append(line)
    return [(header, rows) for header, rows in tables if rows]  # one with no rows is a title


def _continues_markdown(line: Line, rows: Sequence[Line]) -> bool:
    """True if the line has bars, and follows the table's `rows` so far with no break."""
    follows = bool(rows) and line.number <= rows[-1].number + 1
    return follows and "|" in line.text and not line.opens_a_table


def _looks_like_a_row(text: str) -> bool:
    """True if, with some separator, at least three cells and half of all are values."""
    splits = (split(text, separator) for separator in SEPARATORS if separator in text)
    return any(2 < sum(map(is_a_value, cells)) >= len(cells) / 2 for cells in splits)


def _is_amid_rows(lines: Sequence[Line], place: int, header: Header, rows: list[Line]) -> bool:
    """True if `lines[place]` fills the table's columns, or lies between two of its rows.

    `rows` holds the table's rows so far.
    """
    number, after = lines[place].number, lines[place + 1 : place + 2]
    cells = split(lines[place].text, header.separator)
    if header.separator != SPACE and len(cells) == len(header.headings):
        return sum(map(bool, cells)) > 1
    follows_a_row = bool(rows) and rows[-1].number == number - 1
    return follows_a_row and any(n == number + 1 and header.is_a_row(text) for n, text, _ in after)
