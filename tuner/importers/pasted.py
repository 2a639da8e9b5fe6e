"""Tables as people paste them, amid text. Each row is a run, or is skipped with a reason."""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile

from tuner.importers.body import read_body
from tuner.importers.cells import is_a_value
from tuner.importers.checking import ImportedRun, Skipped, run_of
from tuner.importers.figures import CellValues
from tuner.importers.header import Header
from tuner.importers.headings import Glossary
from tuner.importers.shapes import reshaped, with_html_rewritten
from tuner.tables.numbers import NUMBER, DecimalMark, decimal_mark, number_of
from tuner.tables.rows import UnreadableError
from tuner.tables.splitting import LINES_BEFORE_A_TABLE, SEPARATORS, SPACE, Line, lines_in, split

_LOOK_AHEAD = 6
_GAP = r"[\s,;\"]+"  # a spreadsheet may have put separators between the words
_GPU = re.compile(rf"GPU{_GAP}Name:{_GAP}(.+)")
_TIMING = re.compile(
    rf"(?<![\w.+-])(?P<build>[\w.+-]+){_GAP}(?P<model>[\w.+-]+){_GAP}time:{_GAP}"
    rf"(?P<ms>{NUMBER}) ?ms{_GAP}\(={_GAP}(?P<total>{NUMBER}) ?ms{_GAP}/{_GAP}(?P<steps>[1-9]\d*)"
    rf"{_GAP}input_shape=\[(?P<batch>\d+)(?P<shape>[^\]]*)\]"
    rf"(?:[^)]*?world{_GAP}size=(?P<ranks>\d+))?"
)


def read_pasted(
    text: str, file: str, glossary: Glossary | None = None
) -> list[ImportedRun | Skipped]:
    """Reads the tables and timing lines in a text. The result is empty if it has neither.

    `file` is only the name that each result gives as its origin.
    """
    lines, glossary = list(with_html_rewritten(list(lines_in(text)))), glossary or Glossary()
    read = list(_read_timings(lines, file))
    lines = [line for line in lines if not re.search("input_shape|Relative.speed:", line.text)]
    tables = _tables(lines[:LINES_BEFORE_A_TABLE], glossary)
    has_one = any(header and not header.lack for header, _ in tables)
    if has_one and len(lines) > LINES_BEFORE_A_TABLE:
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


def _read_timings(lines: Sequence[Line], file: str) -> Iterator[ImportedRun | Skipped]:
    """Yields a run for each line like `NAME MODEL time: 1ms (...)`, on the GPU last named."""
    if not any("input_shape" in line.text for line in lines):
        return
    times = [[found] for line in lines for found in re.findall(r"([\d.,]+) ?ms", line.text)]
    gpu, mark = "", decimal_mark(times, [0])
    for number, text, _ in lines:
        if named := _GPU.search(text):
            gpu = re.sub(_GAP, " ", named[1]).strip()
        if "time:" in text and "input_shape" in text:
            try:
                yield ImportedRun(run_of([_read_timing(text, mark), {"gpu": gpu}]), file, number)
            except UnreadableError as error:
                yield Skipped(file, number, str(error))


def _read_timing(line: str, mark: DecimalMark) -> CellValues:
    """Returns the column values of a timing line, after checking its arithmetic."""
    found = _TIMING.search(line)
    if found is None:
        raise UnreadableError("it is not `NAME MODEL time: 1ms (= 9ms / 9, input_shape=[...])`")
    step_ms, total_ms = number_of(found["ms"], mark), number_of(found["total"], mark)
    if abs(total_ms / int(found["steps"]) - step_ms) > max(0.1, 0.01 * step_ms):
        raise UnreadableError(f"{total_ms:g} ms / {found['steps']} is not {step_ms:g} ms")
    batch, ranks = int(found["batch"]), int(found["ranks"] or 1)
    shape = "x".join(re.findall(r"\d+", found["shape"]))
    return {
        "case": f"{found['model']} {shape}, batch {batch}, world size {ranks}",
        "model": found["model"],
        "framework": found["build"],
        "build": found["build"],
        "gpus": ranks,
        "dp": ranks,
        "mbs": batch,
        "gbs": batch * ranks,
        "step_s": round(step_ms / 1000, 12),
    }
