"""A table in tune's own columns as rows, with errors that name the line, the column and the fix."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from tuner.errors import InputError
from tuner.knobs.layout import SYNONYMS
from tuner.spec.document import read_text
from tuner.tables.numbers import FRACTIONS, DecimalMark, decimal_mark, number_under
from tuner.tables.rows import TEXT_COLUMNS, Row, UnreadableError, validated
from tuner.tables.splitting import LINES_BEFORE_A_TABLE, HeaderLine, Line, lines_in, split

MAX_MIB = 64
_NEEDED = [name for name, field in Row.model_fields.items() if field.is_required()]
_VALUES = Row.model_fields.keys() - TEXT_COLUMNS
_HINT = "`tune import FILE --csv` reads other headings, and writes a table with every column."


def read_table(path: Path) -> list[Row]:
    """Reads a table in which each row states enough for the cost models to predict it."""
    return list(rows_in(path))


def rows_in(path: Path) -> Iterator[Row]:
    """Yields a table's rows one by one, as each takes some thirty times its text in memory."""
    text = read_text(path, MAX_MIB, "table")
    header = _header(islice(lines_in(text), LINES_BEFORE_A_TABLE), path)
    columns = _columns(header)

    def body() -> Iterator[tuple[int, list[str]]]:
        return (
            (n, split(line, header.separator)) for n, line, _ in lines_in(text) if n > header.line
        )

    figures = [place for place, name in enumerate(columns) if name in FRACTIONS]
    others = [place for place, name in enumerate(columns) if name not in TEXT_COLUMNS]
    mark, line = decimal_mark((cells for _, cells in body()), figures, others), None
    for line, cells in body():
        try:
            yield _row(zip(columns, header.fitted(cells, figures), strict=True), mark)
        except UnreadableError as error:
            raise InputError(f"{path}, line {line}: {error}.") from None
    if line is None:
        raise InputError(f"{path} has no rows. Add one for each run, under the header.")


def _header(lines: Iterable[Line], path: Path) -> HeaderLine:
    """Finds the line that names the most columns; those above it are titles. Raises if unfit."""

    def known(header: HeaderLine) -> int:
        return len(Row.model_fields.keys() & _columns(header))

    header = HeaderLine(0, "", (), 0)
    for line in lines:
        header = max([header, *HeaderLine.ways(line)], key=known)
        if set(_NEEDED) <= set(_columns(header)):
            break
    if known(header) < 2:
        raise InputError(
            f"{path}: has no header with the columns {', '.join(_NEEDED)}, between commas, "
            f"semicolons or tabs. {_HINT}"
        )
    columns, where = _columns(header), f"{path}, line {header.line}"
    if twice := [name for name, count in Counter(columns).items() if name and count > 1]:
        raise InputError(f"{where}: the column {twice[0]} comes twice. Keep one.")
    if missing := [name for name in _NEEDED if name not in columns]:
        raise InputError(f"{where}: the header lacks {', '.join(missing)}. {_HINT}")
    return header


def _columns(header: HeaderLine) -> list[str]:
    """Returns the header's names in standard form."""
    names = (name.lower().replace(" ", "_").replace("-", "_") for name in header.names)
    return [SYNONYMS.get(name, name) for name in names]


def _row(cells: Iterable[tuple[str, str]], mark: DecimalMark) -> Row:
    """Returns the row that has these cells under these columns, or raises `UnreadableError`."""
    stated: dict[str, str | float] = {}
    for column, cell in cells:
        if not cell:
            continue
        is_plain = cell.isalnum() or column not in _VALUES  # pydantic reads a word or bare digits
        try:
            stated[column] = cell if is_plain else number_under(column, cell, mark)
        except UnreadableError as error:
            raise UnreadableError(f"under {column!r}, {error}") from None
    return validated(Row, stated)
