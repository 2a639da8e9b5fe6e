"""A CSV file as rows, with errors that name the line, the column and the fix."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from tuner.errors import InputError
from tuner.knobs.layout import SYNONYMS
from tuner.spec.document import read_text
from tuner.spec.validation import problem_with
from tuner.tables.rows import Row

MAX_MIB = 64


def read_table(path: Path) -> list[Row]:
    """Reads a CSV file in which each row states enough for the cost models to predict it."""
    rows = []
    lines = _lines(path)
    header_line, header = next(lines, (1, []))
    columns = _columns(header, f"{path}, line {header_line}")
    for line, cells in lines:
        where = f"{path}, line {line}"
        if len(cells) < len(columns) or any(cells[len(columns) :]):
            raise InputError(
                f"{where}: has {len(cells)} cells for {len(columns)} columns. "
                "Give each column one, and quote a cell that holds a comma."
            )
        stated = {name: cell for name, cell in zip(columns, cells, strict=False) if cell}
        try:
            rows.append(Row.model_validate(stated))
        except ValidationError as error:
            detail = error.errors()[0]
            problem = (
                "is empty. Fill it in." if detail["type"] == "missing" else problem_with(detail)
            )
            raise InputError(": ".join([where, *map(str, detail["loc"]), problem])) from None
    if not rows:
        raise InputError(f"{path} has no rows. Add one for each run, under the header.")
    return rows


def _lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yields the number and the cells of each non-empty line. The first decides the delimiter."""
    text = read_text(path, MAX_MIB, "table")
    first = text.lstrip().partition("\n")[0]
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=max(",;\t", key=first.count),
        skipinitialspace=True,
        strict=True,
    )
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: is not CSV ({error}).") from None


def _columns(header: list[str], where: str) -> list[str]:
    """Returns the header's column names in standard form; refuses repeated or missing ones.

    `where` is the file and line that an error message starts with.
    """
    names = [name.lower().replace(" ", "_").replace("-", "_") for name in header]
    names = [SYNONYMS.get(name, name) for name in names]
    while names and not names[-1]:
        names.pop()
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{where}: the column {twice[0]} comes twice. Keep one.")
    needed = [name for name, field in Row.model_fields.items() if field.is_required()]
    if missing := [name for name in needed if name not in names]:
        raise InputError(
            f"{where}: the header lacks {', '.join(missing)}. "
            "`tune status --csv` writes a table with every column."
        )
    return names
