"""Runs as CSV and as Markdown. Columns are public: add to them, never change them."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from tuner.tables.rows import Run


def to_csv(runs: Iterable[Run]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(Run.model_fields)
    writer.writerows([_cell(getattr(run, name)) for name in Run.model_fields] for run in runs)
    return text.getvalue()


def markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [[*map(_plain, headings)], ["---"] * len(headings), *([*map(_plain, r)] for r in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _cell(value: object) -> object:
    if isinstance(value, str):
        value = value.replace("\r", " ")
        if value.lstrip().startswith(("=", "+", "-", "@")):
            return f"'{value}"  # or a spreadsheet would run it
    return str(value).lower() if isinstance(value, bool) else value


def _plain(text: str) -> str:
    """An underscore inside a word is no markup, and case names are full of them."""
    return re.sub(r"[\\|<>*`\[\]&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
