"""Runs as CSV, and as the table that people paste. Columns are public: add, never change."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence

from tuner.tables.case_names import name_of
from tuner.tables.rows import Run

_FIGURES = ("memory (MiB)", "latency (ms)", "throughput (samples/s)", "TFLOPs", "B tokens/day")


def to_csv(runs: Iterable[Run]) -> str:
    """Returns the runs as CSV, with a header and every column."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(Run.model_fields)
    writer.writerows([_csv_cell(getattr(run, name)) for name in Run.model_fields] for run in runs)
    return text.getvalue()


def markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns a Markdown table, with any markup in its cells escaped."""
    lines = [[*map(_plain, headings)], ["---"] * len(headings), *([*map(_plain, r)] for r in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _csv_cell(value: object) -> object:
    """Returns a value as a CSV cell: booleans in lower case, and `'` before a would-be formula."""
    if isinstance(value, str):
        value = value.replace("\r", " ")
        if value.lstrip().startswith(("=", "+", "-", "@")):
            return f"'{value}"  # or a spreadsheet would run it
    return str(value).lower() if isinstance(value, bool) else value


def _plain(text: str) -> str:
    """Escapes Markdown. An underscore inside a word, as in a case name, needs no escape."""
    return re.sub(r"[\\|<>*`\[\]&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def to_cells(runs: Sequence[Run]) -> tuple[list[str], list[list[str]]]:
    """Returns the headings and rows of a summary table.

    It has a `build` column if a run names its software variant, and a `source` column if a run has
    a source other than `measured`.
    """
    extras = ["build"] if any(run.build for run in runs) else []
    if any(run.source not in ("", "measured") for run in runs):
        extras.append("source")
    rows = [[name_of(run), *(getattr(run, n) for n in extras), *_figures(run)] for run in runs]
    return ["case", *extras, *_FIGURES], rows


def figure(value: float | None) -> str:
    """Formats a positive number with about four digits, its whole part in full, and no exponent.

    None or 0 gives "-".
    """
    if not value:
        return "-"
    return f"{value:.{max(0, 3 - math.floor(math.log10(value)))}f}"


def _figures(run: Run) -> list[str]:
    """Returns the run's cells under the headings in `_FIGURES`."""
    if not run.has_run:
        return ["OOM" if run.status == "oom" else "failed", *["-"] * (len(_FIGURES) - 1)]
    has_tokens = run.seq and run.samples_per_s and run.arch != "vit"
    a_day = (run.seq or 0) * (run.samples_per_s or 0) * 86400 / 1e9 if has_tokens else None
    step_ms = run.step_s and 1000 * run.step_s
    return [*map(figure, (run.peak_mib, step_ms, run.samples_per_s, run.tflops, a_day))]
