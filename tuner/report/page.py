"""The report's HTML page. It embeds its scripts and data, and its policy forbids any request."""

from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from tuner.export.script import launch_script
from tuner.records import rate
from tuner.report.charts import charts_of
from tuner.report.facts import Facts
from tuner.results.notes import is_loss_checked, notes, on_the_loss, warnings
from tuner.results.ranking import read_ranking
from tuner.spec.units import span
from tuner.store.folder import StudyFolder
from tuner.store.imported import read_imported
from tuner.store.ledger import read_ledger
from tuner.tables.writing import figure, to_cells

_USUAL_AMOUNT = {"tokens": 300e9, "samples": 100e6}


def report_of(folder: StudyFolder, amount: float | None) -> str:
    """Renders a study as HTML.

    Training time is estimated for `amount` tokens (or samples); None means the run's length, or
    else `_USUAL_AMOUNT`.
    """
    ranking = read_ranking(folder)
    job, best, facts = ranking.job, ranking.best, None
    if best and best.measurement:
        amount = amount or (job.spec.run_samples or 0) * job.spec.tokens_per_sample
        amount = amount or _USUAL_AMOUNT[job.spec.unit]
        facts = Facts(ranking, best, best.measurement, read_ledger(folder), amount)
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"rate": rate, "figure": figure, "span": span, "amount": _amount}
    charts = list(charts_of(ranking))
    return pages.get_template("page.html.jinja").render(
        job=job,
        ranking=ranking,
        facts=facts,
        warnings=(first := warnings(ranking)),
        notes=notes(ranking)[len(first) :],
        loss=best and is_loss_checked(ranking, best) and on_the_loss(ranking, best),
        charts=charts,
        figures=[chart.figure.to_dict() for chart in charts],
        imported=to_cells(read_imported(folder)),
        script=best and launch_script(ranking, best),
        plotly=get_plotlyjs() if charts else "",
    )


def _amount(count: float) -> str:
    """Formats a count with a suffix, as in 300B."""
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if count >= size:
            return f"{count / size:g}{letter}"
    return f"{count:,.0f}"
