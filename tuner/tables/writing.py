"""Rows as CSV. Columns are public: add to them, never change them."""

import csv
import io
from collections.abc import Iterable

from tuner.tables.rows import Row


def to_csv(rows: Iterable[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(Row.model_fields)
    writer.writerows([_cell(getattr(row, name)) for name in Row.model_fields] for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # or a spreadsheet would run it
    return str(value).lower() if isinstance(value, bool) else value
