"""Tables as people paste them, with text around. Each row is a run, or is skipped with a reason.

A timing line is a benchmark's result outside any table, as in `NAME MODEL time: 1ms (...)`. A build
is a software variant that is compared side by side, such as `nightly`.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tuner.importers.cells import CellValues, is_a_value
from tuner.importers.checking import ImportedRun, Skipped, run_of
from tuner.importers.header import SEPARATORS, SPACE, Header, split
from tuner.importers.headings import FIGURES
from tuner.importers.numbers import NUMBER, DecimalMark, UnreadableError, decimal_mark, number_of

_BLANK = re.compile(r"[\s|:;,+=\"`\u2500-\u257f-]*")  # a blank line, a rule or an empty row
_OPEN_QUOTE = re.compile(r'(?:^|[,;\t])"(?:[^"]|"")*$')
_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\ufeff\u200b]")
# Full-width digits, letters and signs as ASCII. The comma and the semicolon stay, or they would
# split cells; and NFKC would turn a power into one more digit.
_TO_ASCII = {
    code: code - 0xFEE0 for code in range(0xFF01, 0xFF5C) if chr(code - 0xFEE0) not in ',;"'
}
_TO_ASCII |= str.maketrans("\xa0\u3000\u066b", "  .")
_LONGEST_LINE = 20_000
_LINES_IN_A_CELL = 50
_LOOK_AHEAD = 5
_LINES_BEFORE_A_TABLE = 300
_GAP = r"[\s,;\"]+"  # a spreadsheet may have put separators between the words
_GPU = re.compile(rf"GPU{_GAP}Name:{_GAP}(.+)")
_TIMING = re.compile(
    rf"(?<![\w.+-])(?P<build>[\w.+-]+){_GAP}(?P<model>[\w.+-]+){_GAP}time:{_GAP}"
    rf"(?P<ms>{NUMBER}) ?ms{_GAP}\(={_GAP}(?P<total>{NUMBER}) ?ms{_GAP}/{_GAP}(?P<steps>[1-9]\d*)"
    rf"{_GAP}input_shape=\[(?P<batch>\d+)(?P<shape>[^\]]*)\]"
    rf"(?:[^)]*?world{_GAP}size=(?P<ranks>\d+))?"
)


class _Line(NamedTuple):
    number: int
    text: str


def read_pasted(text: str, file: str) -> list[ImportedRun | Skipped]:
    """Reads the tables and timing lines in a text. The result is empty if it has neither.

    `file` is only the name that each result gives as its origin.
    """
    lines = list(_lines(text))
    read = list(_timings(lines, file)) if any(_is_a_timing(line.text) for line in lines) else []
    lines = [line for line in lines if not re.search("input_shape|Relative.speed:", line.text)]
    tables = [(header, rows) for header, rows in _tables(lines) if rows]  # no rows: only a title
    if any(header for header, _ in tables):
        for header, rows in tables:
            read += _rows(header, rows, file)
    return sorted(read, key=lambda each: each.line or 0)


def _lines(text: str) -> Iterator[_Line]:
    """Yields the lines that have content, cleaned up. A quoted cell may join several."""
    raw = [line[:_LONGEST_LINE] for line in re.split(r"\r\r\n|\r\n|\r|\n", text)]
    place = 0
    while place < len(raw):
        length = 1
        if raw[place].count('"') % 2 and _OPEN_QUOTE.search(raw[place]):
            later = enumerate(raw[place + 1 : place + _LINES_IN_A_CELL], 2)
            length = next((n for n, line in later if line.count('"') % 2), 1)
        line = " ".join(raw[place : place + length])
        line = _CONTROL.sub("", line).translate(_TO_ASCII)
        if not _BLANK.fullmatch(line):
            yield _Line(place + 1, re.sub(r"^(> ?)+", "", line))
        place += length


def _tables(lines: Sequence[_Line]) -> list[tuple[Header | None, list[_Line]]]:
    """Groups the lines into tables, each with its header, or None if it has no known one."""
    tables: list[tuple[Header | None, list[_Line]]] = [(None, [])]
    for place, line in enumerate(lines):
        header, rows = tables[-1]
        if len(tables) == 1 and place > _LINES_BEFORE_A_TABLE:  # a log; scanning it is slow
            break
        below = [each.text for each in lines[place + 1 : place + 1 + _LOOK_AHEAD]]
        if header and header.is_a_row(line.text):
            rows.append(line)
        elif found := Header.find(line.text, line.number, below):
            tables.append((found, []))
        elif header and below and _heads_another_table(line.text, below[0], header):
            tables.append((None, []))
        elif _looks_like_a_row(line.text) or (header and _is_amid_rows(lines, place, header, rows)):
            rows.append(line)
    return tables


def _heads_another_table(text: str, below: str, header: Header) -> bool:
    """True if `text` heads a table of unknown columns, so `header` no longer applies.

    `below` is the line after `text`.
    """
    cells, next_cells = (list(filter(None, split(t, header.separator))) for t in (text, below))
    is_words = len(cells) > 1 and not any(map(is_a_value, cells))
    return is_words and len(cells) == len(next_cells) and header.is_a_row(below)


def _looks_like_a_row(text: str) -> bool:
    """True if, with some separator, at least three cells and half of all are values."""
    splits = (split(text, separator) for separator in SEPARATORS if separator in text)
    return any(2 < sum(map(is_a_value, cells)) >= len(cells) / 2 for cells in splits)


def _is_amid_rows(lines: Sequence[_Line], place: int, header: Header, rows: list[_Line]) -> bool:
    """True if `lines[place]` fills the table's columns, or lies between two of its rows.

    `rows` holds the table's rows so far.
    """
    number, after = lines[place].number, lines[place + 1 : place + 2]
    cells = split(lines[place].text, header.separator)
    if header.separator != SPACE and len(cells) == len(header.headings):
        return sum(map(bool, cells)) > 1
    follows_a_row = bool(rows) and rows[-1].number == number - 1
    return follows_a_row and any(n == number + 1 and header.is_a_row(text) for n, text in after)


def _rows(
    header: Header | None, rows: Sequence[_Line], file: str
) -> Iterator[ImportedRun | Skipped]:
    """Yields a run, or the reason for skipping it, for each row and each build of a table."""
    if header is None:
        reason = "no header above it names a case or a layout, and a time or a throughput"
        yield from (Skipped(file, line.number, reason) for line in rows)
        return
    if unknown := [repr(each.text) for each in header.headings if each.text and not each.field]:
        reason = f"no column is known as {', '.join(unknown)}; its cells are kept only as notes"
        yield Skipped(file, header.line, reason, is_a_column=True)
    is_figure = [heading.field in (*FIGURES, "tflops") for heading in header.headings]
    cells_of_figures = (
        cell
        for line in rows
        for cell, counts in zip(split(line.text, header.separator), is_figure, strict=False)
        if counts
    )
    mark = decimal_mark(cells_of_figures)
    for line in rows:
        try:
            cells = header.cells(line.text)
        except UnreadableError as error:
            yield Skipped(file, line.number, str(error))
            continue
        for build in header.build_names:
            try:
                yield ImportedRun(run_of(header.columns(cells, build, mark)), file, line.number)
            except UnreadableError as error:
                yield Skipped(file, line.number, f"for {build}, {error}" if build else str(error))


def _timings(lines: Sequence[_Line], file: str) -> Iterator[ImportedRun | Skipped]:
    """Yields a run for each timing line, on the GPU that was last named above it."""
    times = (found for line in lines for found in re.findall(r"([\d.,]+) ?ms", line.text))
    gpu, mark = "", decimal_mark(times)
    for number, text in lines:
        gpu = _gpu_in(text) or gpu
        if _is_a_timing(text):
            try:
                yield ImportedRun(run_of([_read_timing(text, mark), {"gpu": gpu}]), file, number)
            except UnreadableError as error:
                yield Skipped(file, number, str(error))


def _gpu_in(line: str) -> str | None:
    """Returns the name in a `GPU Name:` line, or None for any other line."""
    found = _GPU.search(line)
    return found and re.sub(_GAP, " ", found[1]).strip()


def _is_a_timing(line: str) -> bool:
    """True for a benchmark's line such as `NAME MODEL time: 1ms (..., input_shape=[...])`."""
    return "time:" in line and "input_shape" in line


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
