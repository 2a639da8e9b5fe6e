"""Finds a pasted table's header, and works out what its columns hold.

A build is a software variant that a table compares side by side, such as `nightly`. A case is a
row's model and layout, often under a name such as `dp2_mp4_mbs16`. A figure is a measured time,
throughput or memory peak.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, takewhile

from tuner.importers.cells import A_GPU, is_a_value
from tuner.importers.figures import says_oom, unit_in
from tuner.importers.headings import (
    MOST_COLUMNS,
    Glossary,
    Heading,
    as_build_heading,
    heading_of,
    names_a_build,
)
from tuner.importers.vocabulary import BATCH, FIGURES, IGNORED, OOM, SIZES, SPEED, TIMES, words_of
from tuner.knobs.layout import CORE_BY_NAME
from tuner.tables.case_names import NODES, columns_in_name
from tuner.tables.numbers import unit_of
from tuner.tables.rows import MODEL_COLUMNS
from tuner.tables.splitting import SPACE, HeaderLine, Line, split

_LONGEST_HEADING = 5  # in words
_IDENTIFYING = {"case", "build", "framework", "gpu", "gpus", NODES, *MODEL_COLUMNS, *CORE_BY_NAME}
_LOGGED = re.compile(r"\d:\d\d|: +-?\d|\.\.\.\.")  # a clock, `loss: 2.5`, or a listed argument
Columns = Sequence[Sequence[str]]  # the first few cells under each heading


@dataclass(frozen=True)
class Header(HeaderLine):
    """A table's header, with the meaning of each column."""

    headings: tuple[Heading, ...] = ()

    @classmethod
    def find(
        cls, line: Line, below: Sequence[str], glossary: Glossary, above: "Header | None"
    ) -> "Header | None":
        """Parses a line as a header, which may have a `lack`; None if it is not one.

        `below` holds the next few lines, whose cells show what an unknown heading means. `above`
        is the header of the table before.
        """
        lacking = None
        if not below or (_LOGGED.search(line.text) and not line.opens_a_table):
            return None
        for way in cls.ways(line):
            names, separator = way.names, way.separator
            if len(names) > MOST_COLUMNS or (not line.opens_a_table and _is_mostly_values(names)):
                continue
            rows = [split(each, separator) for each in below]
            headings = _headings(list(names), rows, separator, glossary)
            header = replace(way, names=tuple(each.text for each in headings), headings=headings)
            known = sum(heading.field is not None for heading in header.headings)
            is_plain = 3 * known >= len(header.headings) or separator != SPACE
            if not header.lack and is_plain and any(map(header.is_a_row, below[:2])):
                return header
            is_words = not any(map(is_a_value, names)) and len(names) <= len(rows[0])
            is_sure = separator != SPACE or known > 1 or (above and above.separator == SPACE)
            is_full = not any(rows[0][len(names) :]) and header.is_a_row(below[0])
            if line.opens_a_table or (is_words and is_sure and is_full):
                lacking = lacking or header
        return lacking

    @property
    def lack(self) -> str | None:
        """What the table needs a column for before its rows can be read, if anything."""
        if not any(heading.field in (*FIGURES, "status", OOM) for heading in self.headings):
            return "a step time or a throughput"
        return None if _identify(self.headings) else "a case, a model or a layout"

    @property
    def build_names(self) -> list[str]:
        """The builds that have columns of their own. A row gives one run for each.

        If there are none it is `[""]`, so that each row still gives one run.
        """
        return list(dict.fromkeys(h.build for h in self.headings if h.build)) or [""]

    @property
    def gpu(self) -> str:
        """The GPU's name, if that is the heading of the column of cases."""
        first = self.headings[0]
        is_named = first.field == "case" and A_GPU.search(first.text)
        return first.text.replace("_", " ") if is_named else ""

    def is_a_row(self, text: str) -> bool:
        """True if the line has enough values to be a data row of this table."""
        cells = [cell for cell in split(text, self.separator) if cell]
        values = sum(map(is_a_value, cells))
        if self.separator == SPACE:
            return bool(cells and columns_in_name(cells[0])) or 1 < values >= len(cells) / 3
        return len(cells) > 1 and values > 0

    def cells(self, text: str) -> list[str]:
        """Splits a row. Between spaces, a last note may have any number of words."""
        cells, wanted = split(text, self.separator), len(self.headings)
        if self.has_loose_notes and len(cells) == wanted - 1:
            cells.append("")
        if self.has_loose_notes and len(cells) > wanted and not _is_a_figure(cells[wanted - 1]):
            cells[wanted - 1 :] = [" ".join(cells[wanted - 1 :])]
        return cells

    @property
    def has_loose_notes(self) -> bool:
        """True if a row may end in any number of words, so that a shifted one has enough cells."""
        return self.separator == SPACE and self.headings[-1].field == "note"


def _headings(
    names: list[str], rows: Sequence[Sequence[str]], separator: str, glossary: Glossary
) -> tuple[Heading, ...]:
    """Interprets a header's names, with the help of the `rows` below it."""
    if separator == SPACE:
        names = _phrases(names, len(rows[0]), glossary)
    columns = [[row[n] for row in rows if max(n, 1) < len(row)] for n in range(len(names))]
    headings = list(map(_by_its_cells, map(glossary.heading, names), columns))
    headings = _with_a_case(_with_builds(headings, columns), columns)
    return tuple(Heading(h.text, None) if _is_outranked(h, headings) else h for h in headings)


def _phrases(words: list[str], cells: int, glossary: Glossary) -> list[str]:
    """Joins the words that form a known heading; and the others, if a row has fewer `cells`."""
    joined: list[str] = []
    while words:
        spaced = list(takewhile(lambda word: "_" not in word, words[:_LONGEST_HEADING]))
        lengths = range(len(spaced), 1, -1)
        length = next((n for n in lengths if glossary.heading(" ".join(words[:n])).field), 1)
        joined.append(" ".join(words[:length]))
        words = words[length:]
    if len(joined) <= cells:
        return joined
    stretches = groupby(joined, lambda name: glossary.heading(name).field is not None)
    return [name for is_known, own in stretches for name in (own if is_known else [" ".join(own)])]


def _by_its_cells(heading: Heading, cells: Sequence[str]) -> Heading:
    """Reads an unknown heading again with its cells' unit, as for `Step` over `402 ms`."""
    if heading.field:
        return heading
    if not heading.text and all(cell.isdigit() or not cell for cell in cells):  # an index
        return replace(heading, field=IGNORED)
    unit = next(filter(None, map(unit_in, cells)), None)
    if unit and (field := heading_of(f"{heading.text} ({unit})").field) in FIGURES:
        return replace(heading, field=field)
    return heading


def _with_builds(headings: list[Heading], columns: Columns) -> list[Heading]:
    """Reads unknown headings as builds, in a table that has no one column for its speed."""
    if any(heading.field == SPEED for heading in headings):
        return headings
    read = [
        h if h.field else as_build_heading(h, is_measured=any(map(_has_a_speed, cells)))
        for h, cells in zip(headings, columns, strict=True)
    ]
    speeds = [(h, cells) for h, cells in zip(read, columns, strict=True) if h.field == SPEED]
    builds = {heading.build for heading, _ in speeds}
    # Alone, `Setup time` is one more figure. A build needs another, or a name or unit that shows.
    if len(builds) < 2 and not any(
        names_a_build(h.build) or any("/" in cell and unit_in(cell) for cell in cells)
        for h, cells in speeds
    ):
        return headings
    for place, cells in enumerate(columns):
        if not read[place].field and any(map(says_oom, cells)):  # a build that has not run yet
            read[place] = as_build_heading(read[place], is_measured=True)
        elif read[place].build not in builds:
            read[place] = headings[place]
    return read


def _has_a_speed(cell: str) -> bool:
    """True if the cell has a time or a rate with its unit, perhaps after a memory."""
    units = filter(None, map(unit_in, re.split(r"[/,;] ?(?=\d)", cell)))
    return any(unit_of(unit) not in SIZES for unit in units)


def _with_a_case(headings: list[Heading], columns: Columns) -> list[Heading]:
    """Takes an unknown column for the cases' names: the first column, or any if it is needed."""
    if any(heading.field == "case" for heading in headings):
        return headings
    is_a_log = any(words_of(heading.text) in (["step"], ["epoch"]) for heading in headings)
    is_needed = not (_identify(headings) or is_a_log)
    for place, (heading, cells) in enumerate(zip(headings, columns, strict=True)):
        is_first = all(each.field == IGNORED for each in headings[:place])
        has_names = any(columns_in_name(cell) or (cell and not is_a_value(cell)) for cell in cells)
        is_named = heading.field is None and has_names and (is_first or is_needed)
        if is_named or (heading.field == BATCH and is_needed):
            return [*headings[:place], replace(heading, field="case"), *headings[place + 1 :]]
    return headings


def _identify(headings: Sequence[Heading]) -> bool:
    """True if one of the columns tells the table's runs apart."""
    return any(_IDENTIFYING.intersection((each.field or "").split("+")) for each in headings)


def _is_outranked(heading: Heading, headings: Sequence[Heading]) -> bool:
    """True if another column gives the same figure better, as a median does beside a mean."""

    def figure(each: Heading) -> tuple[object, ...]:
        is_a_time = each.unit in (None, "steps/s", *TIMES) or each.field != SPEED
        return each.field, each.build, is_a_time or (each.unit, each.is_per_gpu), bool(each.unit)

    rivals = [each for each in headings if figure(each) == figure(heading)]
    return heading.field in FIGURES and min(rivals, key=lambda h: h.rank).text != heading.text


def _is_mostly_values(cells: Sequence[str]) -> bool:
    """True if the cells look like a data row, and so cannot be a header."""
    values = sum(map(is_a_value, cells))
    return bool(columns_in_name(cells[0])) or any(map(unit_in, cells)) or values == len(cells)


def _is_a_figure(cell: str) -> bool:
    """True for a number, with or without a unit, or for a dash. No note starts with one."""
    return bool(re.fullmatch(r"[\d.,]+|-", cell) or unit_in(cell))
