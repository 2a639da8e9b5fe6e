"""A study, for people to read. The baseline is the user's present layout."""

import typer

from tuner.api.outputs import status_json
from tuner.cli.display.console import say, seconds, show_table
from tuner.measure.speeds import CONFIDENCE
from tuner.records import rate
from tuner.results.notes import is_loss_checked, notes, on_the_loss, warnings
from tuner.results.payback import Payback
from tuner.results.ranking import Ranking
from tuner.results.sameness import on_the_job
from tuner.spec.units import clock, counted, hours_unit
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
    cautions = warnings(ranking)
    for warning in cautions:
        say(warning, style="bold yellow")
    if ranking.ranked:
        _show_layouts(ranking)
    unmeasured = [trial for trial in ranking.trials if trial.measurement is None]
    for trial in unmeasured[-_MOST_LISTED:]:
        say(f"Trial {trial.number}, {trial.layout}: {outcome_of(trial, folder)}")
    if unlisted := sum(max(0, len(each) - _MOST_LISTED) for each in (unmeasured, ranking.ranked)):
        say(f"Not listed: {counted(unlisted, 'more trial')}. --csv and --json have them all.")
    if best := ranking.best:
        is_settled = ranking.verdict and not (ranking.ending and ranking.ending.is_cut_short)
        title = "Best" if is_settled else "Best so far"
        doubt = ", but see the warning above" if cautions else ""
        say(f"{title}: {best.layout} (trial {best.number}){doubt}", style="bold")
        say(f"Measured: {ranking.figures_of(best)}")
        say(f"Job: {on_the_job(ranking, best)}")
        if is_loss_checked(ranking, best):  # else a note says why not
            say(f"Loss: {on_the_loss(ranking, best)}")
    else:
        say(f"No layout has run{' at the full batch' if ranking.ranked else ''}.")
    if ranking.verdict and (speedup := ranking.verdict.speedup):
        if ranking.verdict.winner.layout_result.is_baseline:
            is_alone = len(ranking.ranked) == 1
            why = "no other layout has run" if is_alone else "nothing was found that beats it"
            say(f"That is the baseline: {why}.")
        else:
            bounds = f"({speedup.low:.2f} to {speedup.high:.2f})"
            say(f"Speed-up over the baseline: {speedup.value:.2f}x {bounds}")
    if changes := changes_of(ranking):
        show_table(
            ("change", "speed-up", "how"), map(_cells, changes), "From your layout to the best"
        )
    for note in notes(ranking)[len(cautions) :]:
        say(note)
    if imported := read_imported(folder):
        say(f"It also has {counted(len(imported), 'imported run')}, which --markdown lists.")
    if (spent := read_ledger(folder)).wall_s:
        unit = hours_unit(ranking.job.device)
        say(f"Spent: {clock(spent.wall_s)} and {spent.gpu_hours:,.3g} {unit}")
        if payback := Payback.of(ranking, spent):
            say(payback.told_in(unit))


def _cells(change: Change) -> list[str]:
    """A change from the baseline, and what it was worth."""
    words = (f"{name} {change.before[name]} to {value}" for name, value in change.after.items())
    named = ", ".join(words).lower() + " (lossy)" * change.is_lossy
    return [named, f"{change.speedup:.2f}x", change.source]


def _show_layouts(ranking: Ranking) -> None:
    """Prints the fastest layouts, each with the speed that all of its runs give."""
    finalists, rows = ranking.verdict.results if ranking.verdict else (), []
    listed, tied = ranking.ranked[:_MOST_LISTED], [e.layout_result for e in finalists if e.is_tied]
    for each in listed:
        runs, speed = each.whole_runs or [each.trial], ranking.speeds.interval(each.key)
        found, mark = ranking.figures_of(runs[-1]), "" if each.whole_runs else "~"
        remarks = {
            "outside the present space": not each.is_eligible,
            "baseline": each.is_baseline,
            "trains otherwise": each.fault,
            "tied": each in tied,
        }
        cells = [
            f"{each.layout}" + "".join(f" ({word})" for word, holds in remarks.items() if holds),
            ",".join(str(run.number) for run in runs),
            f"{mark}{seconds(found.sustained_s)}",
            f"{mark}{rate(speed.value)}",
            f"({rate(speed.low)} to {rate(speed.high)})",
            f"{found.peak_mib:,.1f}" if found.peak_mib else None,
            None if each.spare is None else f"{each.spare:.0%}",
        ]
        rows.append(cells)
    speeds = ("step s", f"{ranking.job.spec.unit}/s", f"{CONFIDENCE:.0%} interval")
    caption = (
        "" if all(each.whole_runs for each in listed) else "~ from short steps or a warm start"
    )
    show_table(("layout", "trials", *speeds, "peak MiB", "spare"), rows, caption=caption)
