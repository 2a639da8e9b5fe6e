"""The report's HTML page. It embeds its scripts and data, and its policy forbids any request."""

import re
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from tuner.export.script import launch_script
from tuner.measure.speeds import CONFIDENCE
from tuner.records import rate
from tuner.report.charts import charts_of
from tuner.report.losses import loss_chart
from tuner.report.parts import differences, headline, rehearsal_rows, trial_rows
from tuner.report.steps import steps_chart
from tuner.results.notes import notes, on_the_loss, warnings
from tuner.results.ranking import read_ranking
from tuner.results.sameness import on_the_job
from tuner.spec.units import hours_unit, span
from tuner.store.folder import StudyFolder
from tuner.store.imported import read_imported
from tuner.store.ledger import read_ledger
from tuner.store.rehearsals import read_rehearsals
from tuner.tables.writing import figure, to_cells


def report_of(folder: StudyFolder, amount: float | None) -> str:
    """Renders a study as HTML, or the imported runs of one that has not begun.

    Training time is estimated for `amount` tokens (or samples); None means the run's length, or
    else a usual one.
    """
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"rate": rate, "figure": _figure, "span": span, "amount": _amount}
    pages.filters["split_at_code"] = re.compile(r"`([a-z ._-]+)`").split
    imported = to_cells(read_imported(folder))
    if folder.has_only_imports():
        return pages.get_template("page.html.jinja").render(imported=imported)
    parts = _parts(folder, amount)
    return pages.get_template("study.html.jinja").render(parts, imported=imported)


def _parts(folder: StudyFolder, amount: float | None) -> dict[str, Any]:
    """All that a study's template shows, by its name there."""
    ranking, rehearsals = read_ranking(folder), read_rehearsals(folder)
    job, best = ranking.job, ranking.best
    cautions, loss = warnings(ranking), best and on_the_loss(ranking, best)
    # On CPU, a trial of the user's trainer gives its process's size, and a rehearsal its tensors'.
    peaks_compare = job.device != "cpu" or not job.spec.trainer
    charts = list(charts_of(ranking, rehearsals if peaks_compare else ()))
    rows = list(trial_rows(ranking))
    steps = {row["trial"].number: row["steps"].series for row in rows if row["steps"].kinds}
    return {
        "job": job,
        "ranking": ranking,
        "facts": best and headline(ranking, best, read_ledger(folder), amount),
        "device_hours": hours_unit(job.device),
        "interval": f"{CONFIDENCE:.0%} interval",
        "warnings": cautions,
        "notes": [note for note in notes(ranking) if note not in (*cautions, f"Loss: {loss}")],
        "changes": best and differences(ranking, best),
        "sameness": best and on_the_job(ranking, best),
        "loss": loss,
        "loss_chart": loss_chart(ranking),
        "charts": charts,
        "rows": rows,
        "steps": steps,
        "steps_chart": steps and steps_chart(),
        "rehearsals": list(rehearsal_rows(ranking, rehearsals)),
        "peaks_compare": peaks_compare,
        "script": best and launch_script(ranking, best),
        "plotly": get_plotlyjs() if charts or steps else "",
    }


def _figure(value: float | None) -> str:
    """Formats a number as the pasted tables do, but with commas between its thousands."""
    return rate(value) if value and value >= 1000 else figure(value)


def _amount(count: float) -> str:
    """Formats a count with a suffix, as in 300B."""
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if count >= size:
            return f"{count / size:.4g}{letter}"
    return f"{count:,.0f}"
