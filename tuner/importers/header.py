"""Finds a pasted table's header, and splits the lines under it into cells.

A build is a software variant that a table compares side by side, such as `nightly`. A case is a
row's model and layout, often under a name such as `dp2_mp4_mbs16`. A figure is a measured time,
throughput or memory peak.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from tuner.importers.cells import CellValues, has_a_unit, is_a_value, read_cell, says_oom
from tuner.importers.headings import (
    FIGURES,
    OOM,
    Heading,
    as_build_heading,
    heading_of,
    is_spelt_right,
)
from tuner.importers.numbers import OTHER_UNIT, UNIT, DecimalMark, UnreadableError
from tuner.tables.case_names import columns_in_name
from tuner.tables.rows import MODEL_COLUMNS, SIZE_COLUMNS

SPACE = " "
SEPARATORS = ("|", "\t", ";", ",", SPACE)
_WORD = re.compile(r'"(?:[^"]|"")*"(?!\S)|\([^()]*\)(?!\S)|\S+')
_AFTER_A_NUMBER = re.compile(rf"(?i){UNIT}|{OTHER_UNIT}|[BM]")
_LONGEST_HEADING = 5  # in words
_IDENTIFYING = {"case", "build", "framework", *MODEL_COLUMNS, *SIZE_COLUMNS}
_A_GPU = re.compile(r"(?i)nvidia|geforce|tesla|(?<![a-z])[abhv][12]00(?!\d)")
_MOST_COLUMNS = 200


def split(line: str, separator: str) -> list[str]:
    """Splits a line into cells at `separator`, respecting quotes and Markdown escapes."""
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
    """Splits a line at spaces.

    A unit stays with its number, a bracket with the word before it, and / and + join two words.
    """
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
    """Joins a header's words wherever several form one known heading."""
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


@dataclass(frozen=True)
class Header:
    """A table's header: its separator, the meaning of each column, and its line number."""

    separator: str
    headings: tuple[Heading, ...]
    line: int
    gpu: str = ""  # the GPU's name, if that is the heading of the column of cases

    @classmethod
    def find(cls, text: str, line: int, below: Sequence[str]) -> "Header | None":
        """Parses `text`, the file's line number `line`, as a header; None if it is not one.

        `below` holds the next few lines, whose cells show what an unknown heading means.
        """
        for separator in (each for each in SEPARATORS if each in text):
            if separator == SPACE and text.lstrip().startswith("|"):
                continue
            names = split(text, separator)
            while names and not names[-1]:
                names.pop()
            if not 1 < len(names) <= _MOST_COLUMNS or _is_mostly_values(names):
                continue
            rows = [split(each, separator) for each in below]
            header = cls._of(separator, phrases(names) if separator == SPACE else names, line, rows)
            fields = {heading.field for heading in header.headings}
            known = sum(heading.field is not None for heading in header.headings)
            is_plain = 3 * known >= len(header.headings) or separator != SPACE
            has_rows = any(map(header.is_a_row, below[:2]))
            has_results = fields & {*FIGURES, "status", OOM}
            if fields & _IDENTIFYING and has_results and is_plain and has_rows:
                return header
        return None

    @classmethod
    def _of(cls, separator: str, names: list[str], line: int, rows: list[list[str]]) -> "Header":
        """Builds a header, inferring the meaning of unknown headings from the `rows` below."""
        headings, gpu = [heading_of(name) for name in names], ""
        if separator == SPACE and rows and len(rows[0]) < len(headings):
            headings = _with_unknown_words_joined(headings)
        columns = [[row[n] for row in rows if n < len(row)] for n in range(len(headings))]
        for place, (heading, cells) in enumerate(zip(headings, columns, strict=True)):
            if heading.field:
                continue
            if heading.text and (heading.unit or any(map(has_a_unit, cells))):
                headings[place] = as_build_heading(heading)
            elif place == 0 and any(columns_in_name(c) or not is_a_value(c) for c in cells):
                has_one = any(each.field == "case" for each in headings)
                headings[0] = heading if has_one else replace(heading, field="case")
                gpu = heading.text.replace("_", " ") if _A_GPU.search(heading.text) else ""
        # Beside other builds, an unknown column with OOM marks is a build that has not run yet.
        for place, (heading, cells) in enumerate(zip(headings, columns, strict=True)):
            if not heading.field and any(h.build for h in headings) and any(map(says_oom, cells)):
                headings[place] = as_build_heading(heading)
        builds = {heading.build for heading in headings} - {""}
        if len(builds) == 1 and any(h.field in FIGURES and not h.build for h in headings):
            # A lone "build" beside known figures is only one more figure, of an unknown kind.
            headings = [Heading(h.text, None) if h.build else h for h in headings]
        return cls(separator, tuple(headings), line, gpu)

    @property
    def build_names(self) -> list[str]:
        """The builds that have columns of their own. A row gives one run for each.

        If there are none it is `[""]`, so that each row still gives one run.
        """
        return list(dict.fromkeys(h.build for h in self.headings if h.build)) or [""]

    def is_a_row(self, text: str) -> bool:
        """True if the line has enough values to be a data row of this table."""
        cells = [cell for cell in split(text, self.separator) if cell]
        values = sum(map(is_a_value, cells))
        if self.separator == SPACE:
            return bool(cells and columns_in_name(cells[0])) or 1 < values >= len(cells) / 3
        return len(cells) > 1 and values > 0

    def cells(self, text: str) -> list[str]:
        """Splits a row into one cell for each heading, or raises `UnreadableError`."""
        cells, wanted = split(text, self.separator), len(self.headings)
        has_notes = self.headings[-1].field == "note"
        if self.separator == SPACE:
            cells = _with_remarks_joined(cells) if self.build_names != [""] else cells
            if has_notes and len(cells) == wanted - 1:
                cells.append("")
            if has_notes and len(cells) > wanted and not _is_a_figure(cells[wanted - 1]):
                cells[wanted - 1 :] = [" ".join(cells[wanted - 1 :])]
        if len(cells) < wanted or any(cells[wanted:]):
            raise UnreadableError(
                f"it has {len(cells)} cells, and the header on line {self.line} has {wanted}"
            )
        return cells[:wanted]

    def columns(self, cells: Sequence[str], build: str, mark: DecimalMark) -> Iterator[CellValues]:
        """Yields the values of a `Run`'s columns that one row states for `build`.

        `cells` has one cell for each heading. Columns that belong to no build count for every one.
        """
        own = [(h, c) for h, c in zip(self.headings, cells, strict=True) if h.build in ("", build)]
        counts = Counter(
            (h.field, h.unit, h.is_per_gpu)
            for h, _ in own
            if h.field not in (None, "derived", "note")
        )
        if twice := [field for (field, *_), count in counts.items() if count > 1]:
            raise UnreadableError(f"the header on line {self.line} has two columns for {twice[0]}")
        is_oom = any(h.field in FIGURES and says_oom(cell) for h, cell in own)
        for heading, cell in own:
            try:
                yield read_cell(heading, cell, mark)
            except UnreadableError as error:
                if is_oom and heading.field in FIGURES:  # as in `>80`
                    continue
                raise UnreadableError(f"under {heading.text!r}, {error}") from None
            if heading.field == "case":
                yield columns_in_name(cell)
        yield {name: text for name, text in (("build", build), ("gpu", self.gpu)) if text}


def _is_mostly_values(cells: Sequence[str]) -> bool:
    """True if the cells look like a data row, and so cannot be a header."""
    values = sum(map(is_a_value, cells))
    return bool(columns_in_name(cells[0])) or any(map(has_a_unit, cells)) or values == len(cells)


def _is_a_figure(cell: str) -> bool:
    """True for a number, with or without a unit, or for a dash. No note starts with one."""
    return re.fullmatch(r"[\d.,]+|-", cell) is not None or has_a_unit(cell)


def _with_unknown_words_joined(headings: Sequence[Heading]) -> list[Heading]:
    """Joins each stretch of unknown headings into one heading."""
    joined: list[Heading] = []
    for is_known, group in groupby(headings, lambda heading: heading.field is not None):
        own = list(group)
        joined += own if is_known else [heading_of(" ".join(each.text for each in own))]
    return joined


def _with_remarks_joined(cells: Sequence[str]) -> list[str]:
    """Appends the words that follow a figure with a unit to that figure's cell."""
    joined: list[str] = []
    for cell in cells:
        if joined and has_a_unit(joined[-1]) and not is_a_value(cell):
            joined[-1] += f" {cell}"
        else:
            joined.append(cell)
    return joined
