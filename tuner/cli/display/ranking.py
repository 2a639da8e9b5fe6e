"""A study, for people to read. The baseline is the user's present layout."""

from collections.abc import Callable, Sequence

import typer
from rich.table import Table

from tuner.api.outputs import status_json
from tuner.cli.display.console import console, seconds, table
from tuner.measure.speeds import CONFIDENCE, Interval
from tuner.records import rate
from tuner.results.layout_results import LayoutResult
from tuner.results.notes import is_loss_checked, notes, on_the_loss, warnings
from tuner.results.payback import Payback
from tuner.results.ranking import Ranking
from tuner.spec.units import clock
from tuner.store.folder import StudyFolder
from tuner.store.imported import read_imported
from tuner.store.ledger import read_ledger
from tuner.study.changes import Change, changes_of
from tuner.study.telling import outcome_of

_MOST_LISTED = 40


def show_ranking(ranking: Ranking, folder: StudyFolder, as_json: bool) -> None:
    """Prints a study's ranked layouts, its failures and its best layout."""
    if as_json:
        typer.echo(status_json(folder, ranking))
        return
    out, cautions = console(), warnings(ranking)
    for warning in cautions:
        out.print(warning, style="bold yellow")
    if ranking.ranked:
        out.print(_layouts_table(ranking), soft_wrap=False)
    unmeasured = [trial for trial in ranking.trials if trial.measurement is None]
    for trial in unmeasured[-_MOST_LISTED:]:
        out.print(f"Trial {trial.number}, {trial.layout}: {outcome_of(trial, folder)}")
    if unlisted := sum(max(0, len(each) - _MOST_LISTED) for each in (unmeasured, ranking.ranked)):
        out.print(f"{unlisted} more trials are not listed; --csv and --json have them all.")
    if best := ranking.best:
        is_settled = ranking.verdict and not (ranking.ending and ranking.ending.is_cut_short)
        title = "Best" if is_settled else "Best so far"
        doubt = ", but see the warning above" if cautions else ""
        out.print(f"{title}: {best.layout} (trial {best.number}){doubt}", style="bold")
        out.print(f"Measured: {ranking.figures_of(best)}")
        if is_loss_checked(ranking, best):  # else a note says why not
            out.print(f"Loss: {on_the_loss(ranking, best)}")
    else:
        out.print(f"No layout has run{' at the full batch' if ranking.ranked else ''}.")
    if ranking.verdict and (speedup := ranking.verdict.speedup):
        if ranking.verdict.winner.layout_result.is_baseline:
            is_alone = len(ranking.ranked) == 1
            why = "no other layout has run" if is_alone else "nothing was found that beats it"
            out.print(f"That is the baseline: {why}.")
        else:
            bounds = _bounds(speedup, "{:.2f}".format)
            out.print(f"Speed-up over the baseline: {speedup.value:.2f}x {bounds}")
    if changes := changes_of(ranking):
        out.print(_changes_table(changes), soft_wrap=False)
    for note in notes(ranking)[len(cautions) :]:
        out.print(note)
    if imported := read_imported(folder):
        out.print(f"It also has {len(imported)} imported runs, which --markdown lists.")
    if (spent := read_ledger(folder)).wall_s:
        out.print(f"Spent: {clock(spent.wall_s)} and {spent.gpu_hours:,.3g} GPU-hours")
        if payback := Payback.of(ranking, spent):
            out.print(str(payback))


def _changes_table(changes: Sequence[Change]) -> Table:
    """Builds the table of what each change from the baseline was worth."""
    made = table("change", "speed-up", "how", title="From your layout to the best")
    for each in changes:
        words = (f"{name} {each.before[name]} to {value}" for name, value in each.after.items())
        lossy = " (lossy)" * each.is_lossy
        made.add_row(", ".join(words).lower() + lossy, f"{each.speedup:.2f}x", each.source)
    return made


def _layouts_table(ranking: Ranking) -> Table:
    """Builds the table of the fastest layouts, each with the speed that all of its runs give."""
    listed, unit = ranking.ranked[:_MOST_LISTED], ranking.job.spec.unit
    tied = (
        [e.layout_result for e in ranking.verdict.results if e.is_tied] if ranking.verdict else []
    )
    has_peaks = any(each.measurement.peak_mib for each in listed)
    has_a_limit = any(each.spare is not None for each in listed)
    headings = ("layout", "trials", "step s", f"{unit}/s", f"{CONFIDENCE:.0%} interval")
    made = table(*headings, *["peak MiB"] * has_peaks, *["spare"] * has_a_limit)
    for each in listed:
        runs, speed = each.whole_runs or [each.trial], ranking.speeds.interval(each.key)
        found, mark = ranking.figures_of(runs[-1]), "" if each.whole_runs else "~"
        if mark:
            made.caption = "~ from short steps or a warm start"
            made.caption_justify = "left"
        made.add_row(
            _name(each) + " (tied)" * (each in tied),
            ",".join(str(run.number) for run in runs),
            f"{mark}{seconds(found.sustained_s)}",
            f"{mark}{rate(speed.value)}",
            _bounds(speed, rate),
            *[f"{found.peak_mib:,.1f}" if found.peak_mib else ""] * has_peaks,
            *["" if each.spare is None else f"{each.spare:.0%}"] * has_a_limit,
        )
    return made


def _name(layout_result: LayoutResult) -> str:
    """Names a layout, with a remark if it is the baseline or cannot win."""
    layout = layout_result.layout
    if not layout_result.is_eligible:
        return f"{layout} (outside the present space)"
    if layout_result.is_baseline:
        return f"{layout} (baseline)"
    return f"{layout} (trains otherwise)" if layout_result.fault else f"{layout}"


def _bounds(interval: Interval, style: Callable[[float], str]) -> str:
    """Formats an interval as `(low to high)`, each bound by `style`."""
    return f"({style(interval.low)} to {style(interval.high)})"
