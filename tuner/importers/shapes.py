"""Rewrites tables of other shapes as Markdown, with one line of headings and a row for each run.

Those are HTML, aligned columns as pandas and tabulate print them, headers of several lines, and
transposed tables, which have a column for each run.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from html.parser import HTMLParser
from itertools import groupby

from tuner.importers.cells import is_a_value
from tuner.importers.headings import MOST_COLUMNS, Glossary, as_build_heading
from tuner.importers.vocabulary import FIGURES, IGNORED, SPEED
from tuner.tables.case_names import columns_in_name
from tuner.tables.splitting import AFTER_A_NUMBER, GAP, SEPARATORS, SPACE, Line, split

Grid = list[list[str]]
_STAND_INS = {"br": "  ", "p": "  ", "sup": "^"}  # so that no two numbers run together
_NO_CELL = re.compile(r"\s\s|\d \d|(?:^|\s)=|:$")  # two cells, or a log's `name = value`


def reshaped(lines: Sequence[Line], glossary: Glossary) -> list[Line]:
    """Returns the lines, with each table of another shape rewritten."""
    result: list[Line] = []
    for separator, block in _delimited_blocks(_with_columns_delimited(lines, glossary)):
        if separator and len(block) > 1:
            block = _transposed(block, separator, glossary) or block
        result += _with_one_header(block, glossary) if separator == "|" else block
    return result


def _as_markdown(numbers: Iterable[int], grid: Iterable[Iterable[str]]) -> list[Line]:
    """Returns the lines of a table that `split` gives these cells for. The first is its header."""
    rows = (" | ".join(re.sub(r"[^\w\s]", r"\\\g<0>", cell) for cell in row) for row in grid)
    numbered = enumerate(zip(numbers, rows, strict=True))
    return [Line(number, f"| {row} |", place == 0) for place, (number, row) in numbered]


def _with_columns_delimited(lines: Sequence[Line], glossary: Glossary) -> Iterator[Line]:
    """Puts bars between aligned columns, and joins the parts of a frame that pandas wrapped."""
    blocks = list(_aligned_blocks(lines))[::-1]
    while blocks:
        block = blocks.pop()
        grid, part = _columns(block), block
        while grid and blocks and any(line.text.rstrip().endswith(" \\") for line in part):
            more = _columns(blocks[-1])
            if len(more) != len(grid):
                break
            grid, part = _side_by_side(grid, more), blocks.pop()
        names = [*grid[0], *(row[0] for row in grid[:MOST_COLUMNS])] if grid else []
        is_a_table = any(glossary.heading(name).field for name in names)
        yield from _as_markdown((line.number for line in block), grid) if is_a_table else block


def _side_by_side(left: Grid, right: Grid) -> Grid:
    """Joins two parts of a frame, without the columns of the index, which both have."""
    known = set(zip(*left, strict=True))
    new = [column for column in zip(*right, strict=True) if column not in known]
    return [[*row, *(column[n] for column in new)] for n, row in enumerate(left)]


def _aligned_blocks(lines: Sequence[Line]) -> Iterator[list[Line]]:
    """Groups the lines that have gaps and no delimiter. Words after a break open another group."""

    def has_gaps(line: Line) -> bool:
        return bool(GAP.search(line.text.rstrip())) and not re.search(r"[|\t]|[,;]  ", line.text)

    block: list[Line] = []
    for place, line in enumerate(lines):
        # pandas prints the names of the index on a line of their own, under the header.
        is_inside = len(block) == 1 and block[0].text[0] == " " and _are_words(line.text)
        if not (has_gaps(line) or is_inside):
            yield from filter(None, [block, [line]])
            block = []
            continue
        is_apart = block and line.number > lines[place - 1].number + 1
        if is_apart and _are_words(line.text) and not _are_words(block[-1].text):
            yield block
            block = []
        block.append(line)
    yield from filter(None, [block])


def _are_words(text: str) -> bool:
    """True if none of the line's aligned cells is a value."""
    return not any(map(is_a_value, GAP.split(text.strip())))


def _columns(block: Sequence[Line]) -> Grid:
    """Returns the cells of aligned lines, or none if they are not aligned."""
    texts = [line.text.rstrip().removesuffix(" \\").rstrip() for line in block]
    grid = [GAP.split(text.strip()) for text in texts]
    if all(len(row) == 1 for row in grid[1:]):
        return []
    if len({len(row) for row in grid}) > 1:  # some cells are blank, or only a space apart
        grid = _cut_at_gutters(texts)
    return [] if any(_NO_CELL.search(cell) for row in grid for cell in row) else grid


def _cut_at_gutters(texts: Sequence[str]) -> Grid:
    """Cuts lines wherever all have a space, but not inside a heading or before a unit."""
    texts = ["".join(c + "\0" * (unicodedata.east_asian_width(c) == "W") for c in t) for t in texts]
    used = {place for text in texts for place, char in enumerate(text) if char != " "}
    ink = "".join("x" if place in used else " " for place in range(max(used) + 1))

    def cut(start: int, end: int) -> list[str]:
        return [text[start:end].replace("\0", "").strip() for text in texts]

    spans: list[tuple[int, int]] = []
    for start, end in (found.span() for found in re.finditer("x+", ink)):
        if spans and start == spans[-1][1] + 1 and _is_one_column(cut(*spans[-1]), cut(start, end)):
            start = spans.pop()[0]
        spans.append((start, end))
    return [list(row) for row in zip(*(cut(*span) for span in spans), strict=True)]


def _is_one_column(left: Sequence[str], right: Sequence[str]) -> bool:
    """True if two stretches that are a space apart are halves of one column. Each starts on top."""
    if all(AFTER_A_NUMBER.fullmatch(cell) for cell in right[1:] if cell) or not any(left[1:]):
        return True
    return not (left[0] and right[0]) and not (left[1] and right[1] and _are_words(right[1]))


def _delimited_blocks(lines: Iterable[Line]) -> Iterator[tuple[str | None, list[Line]]]:
    """Groups the lines of each table, with their separator; it is None for other lines."""
    tables = 0

    def kind(line: Line) -> tuple[str | None, int, int]:
        nonlocal tables
        tables += line.opens_a_table
        separator = next((each for each in SEPARATORS if each != SPACE and each in line.text), None)
        return separator, len(split(line.text, separator)) if separator else 0, tables

    return ((separator, list(block)) for (separator, *_), block in groupby(lines, kind))


def _transposed(block: Sequence[Line], separator: str, glossary: Glossary) -> list[Line]:
    """Returns a row for each column, if the first column is a better header than the first row."""
    if len(block) > MOST_COLUMNS:
        return []
    grid = [row for line in block if any((row := split(line.text, separator))[1:])]  # no titles
    down = [glossary.heading(row[0]).field for row in grid]
    across = [glossary.heading(cell).field for cell in grid[0]] if grid else []
    if SPEED not in down or SPEED in across[1:] or len(grid) < 2:
        return []
    header, *rows = map(list, zip(*grid, strict=True))
    if rows[0][0].lower() in ("unit", "units"):
        header[1:] = map("{} {}".format, header[1:], rows.pop(0)[1:])
    rows = [row for row in rows if glossary.heading(row[0]).field not in (IGNORED, "note")]
    if not down[0]:  # the corner is blank, or says `Metric`
        header[0] = "case" if all(columns_in_name(row[0], least=1) for row in rows) else "build"
    return _as_markdown([block[0].number] * (len(rows) + 1), [header, *rows])


def _with_one_header(block: list[Line], glossary: Glossary) -> list[Line]:
    """Joins the lines of a header, such as a name above its unit, where that reads no worse."""
    top: Grid = []
    for line in block:
        cells = split(line.text, "|")
        is_a_title = set(cells) <= {cells[0], ""}
        if any(map(is_a_value, cells)) or (is_a_title and (not top or any(row[0] for row in top))):
            break
        top.append(cells)
    if not 1 < len(top) < len(block):
        return block

    def known(names: Iterable[str]) -> int:
        headings = map(glossary.heading, names)
        return sum(bool(each.field or as_build_heading(each).field) for each in headings)

    if len(set(top[-1])) < len(top[-1]) and all(top[-1][1:]):  # Markdown has no spanning cell
        for place in range(1, len(top[0])):
            top[0][place] = top[0][place] or top[0][place - 1]
    names = []
    for parts in zip(*top, strict=True):
        whole = " ".join(dict.fromkeys(filter(None, parts)))
        # `TP` under `Parallelism` needs no more, but `time` under `Forward` does.
        stands_alone = glossary.heading(parts[-1]).field not in (None, *FIGURES)
        names.append(parts[-1] if stands_alone and not glossary.heading(whole).field else whole)
    if known(names) < max(map(known, top)):
        return block
    return [*_as_markdown([block[0].number], [names]), *block[len(top) :]]


def with_html_rewritten(lines: Sequence[Line]) -> Iterator[Line]:
    """Yields the lines outside any `<table>`, and a line for each row inside one."""
    table = None
    for line in lines:
        if table is None and not re.search(r"(?i)(?<!\\)<table\b", line.text):
            yield line
            continue
        table = table or _HtmlTable()
        table.number = line.number
        table.feed(line.text.replace("<![", "<!") + " ")  # html.parser asserts on a stray `<![`
        if "</table" in line.text.lower() or line is lines[-1]:
            yield from table.lines()
            table = None


class _HtmlTable(HTMLParser):
    """Collects one table's cells. A cell that spans is the same list of texts in each place."""

    def __init__(self) -> None:
        super().__init__()
        self.number = 0  # of the line that is being fed
        self._numbers: list[int] = []  # of the line on which each row starts
        self._rows: dict[int, dict[int, list[str]]] = {}
        self._cell: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "tr":
            self._numbers.append(self.number)
        elif tag in ("td", "th"):
            spans = {name: int(n) for name, n in attrs if n and re.fullmatch(r"[1-9]\d{0,3}", n)}
            down, across = (min(spans.get(n, 1), MOST_COLUMNS) for n in ("rowspan", "colspan"))
            top, self._cell = len(self._numbers), []
            taken = self._rows.setdefault(top, {})
            left = next(place for place in range(len(taken) + 1) if place not in taken)
            for row in range(top, top + down):
                places = dict.fromkeys(range(left, min(left + across, MOST_COLUMNS)), self._cell)
                self._rows.setdefault(row, {}).update(places)
        else:
            self._cell.append(_STAND_INS.get(tag, ""))

    def handle_endtag(self, tag: str) -> None:
        if tag in ("td", "th"):
            self._cell = []

    def handle_data(self, data: str) -> None:
        self._cell.append(re.sub(r"\s+", " ", data))

    def lines(self) -> list[Line]:
        """Returns the table's rows."""
        rows = (sorted(self._rows.get(n + 1, {}).items()) for n in range(len(self._numbers)))
        return _as_markdown(self._numbers, (["".join(texts) for _, texts in row] for row in rows))
