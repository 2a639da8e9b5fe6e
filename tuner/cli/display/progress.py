"""A search with live progress, and then its result."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import typer
from rich.console import Console
from rich.text import Text

from tuner.cli import STARTED
from tuner.cli.display.console import console
from tuner.cli.display.ranking import show_ranking, verdict
from tuner.errors import TuneError
from tuner.results.notes import advice
from tuner.search.running import Event, Listener, Notice, Stepped, TrialEnded, TrialStarted
from tuner.spec.job import Request
from tuner.store.folder import StudyFolder
from tuner.study.session import Summary, run_study


def search(request: Request, folder: StudyFolder, as_json: bool) -> None:
    """Runs a study with live progress and prints its ranking. Raises if it has no best layout."""
    notices, has_begun = console(stderr=True), False
    resume = f"tune resume {shlex.quote(str(folder.path))}"
    try:
        with live_progress(notices, folder) as listener:

            def listen(event: Event) -> None:
                nonlocal has_begun
                has_begun = has_begun or isinstance(event, TrialStarted)
                listener(event)

            summary = run_study(request, folder, listen, STARTED)
    except KeyboardInterrupt:
        notices.print("Interrupted." + f" Continue with: {resume}" * folder.holds_a_study())
        raise typer.Exit(130) from None
    except (TuneError, OSError):
        if has_begun:
            notices.print(f"Stopped. Every finished trial is saved. Continue with: {resume}")
        raise
    ruled_out = len(summary.ending.candidates.ruled_out)
    skipped = f" Running out of memory ruled out {ruled_out} untried layouts." if ruled_out else ""
    if rejected := len(summary.ending.candidates.rejected):
        skipped += f" The trainer's rejections ruled out {rejected} with the same cause."
    notices.print(f"Stopped: {summary.ending.reason}.{skipped}")
    show_ranking(summary.ranking, folder, as_json)
    if summary.ranking.best is None:
        raise TuneError(_no_result(summary))
    (notices if as_json else console()).print(f"Launch script: {folder.script}")


def _no_result(summary: Summary) -> str:
    """Explains why a search ended with no best layout, and what would help."""
    if summary.ending.is_cut_short or not summary.ranking.trials:
        return (
            "time ran out before a layout was measured at the full batch. "
            "Continue with `tune resume`, in a new allocation or with more --time or --gpu-hours."
        )
    if summary.ranking.ranked:
        return "layouts ran, but none of them can win. The notes above say why."
    untried = len(summary.ending.candidates.untried)
    verdict = "no layout ran."
    if any(trial.state == "pruned" for trial in summary.ranking.trials):
        verdict = "nothing fits so far." if untried else "nothing fits."
    steps = advice(summary.ranking, untried)
    return "\n".join([f"{verdict} What would help:", *(f"  {step}" for step in steps)])


@contextmanager
def live_progress(console: Console, folder: StudyFolder) -> Iterator[Listener]:
    """Yields a listener that prints the search's events, with a spinner on a terminal.

    `folder` is the study's, so that a failed trial's line can name its log.
    """
    spinner = console.status("", refresh_per_second=4)
    headings: dict[int, str] = {}
    doing: dict[int, str] = {}

    def say(text: str, style: str | None = None) -> None:
        with suppress(OSError):  # a job log on a full disk must not cost a trial
            console.print(text, style=style)

    def show(event: Event) -> None:
        match event:
            case Notice(text):
                say(text)
            case TrialStarted(trial, place, budget):
                stage = "final " if trial.phase == "confirm" else ""
                heading = f"[{stage}{place}/{budget}] trial {trial.number}: {trial.layout}"
                headings[trial.number], doing[trial.number] = heading, f"{heading}: starting"
                if not console.is_terminal:
                    say(heading)
            case Stepped(trial, step):
                took = f"step {step.number} took {step.step_s:.3g} s"
                doing[trial.number] = f"{headings[trial.number]}: {took}"
            case TrialEnded(trial):
                del doing[trial.number]
                heading = headings.pop(trial.number)
                if console.is_terminal:
                    say(heading)
                label = "" if console.is_terminal else f"trial {trial.number}: "
                say(f"    {label}{verdict(trial, folder)}", style="dim")
        spinner.update(Text("\n".join(tuple(doing.values()))))

    with spinner if console.is_terminal else nullcontext():
        yield show
