"""What `run` and `resume` share: search with live progress, then show the result."""

import shlex

import typer

from tuner.cli import STARTED
from tuner.cli.display import show_standings
from tuner.cli.output import console
from tuner.cli.progress import live_progress
from tuner.errors import TuneError
from tuner.events import Event, TrialStarted
from tuner.results.advice import advice
from tuner.session import Summary, run_study
from tuner.spec.job import Request
from tuner.store.folder import StudyFolder


def search(request: Request, folder: StudyFolder, as_json: bool) -> None:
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
    notices.print(f"Stopped: {summary.ending.reason}.{skipped}")
    show_standings(summary.standings, folder, as_json)
    if summary.standings.best is None:
        raise TuneError(_no_result(summary))
    (notices if as_json else console()).print(f"Launch script: {folder.script}")


def _no_result(summary: Summary) -> str:
    if summary.ending.is_cut_short or not summary.standings.trials:
        return (
            "time ran out before a layout was measured at the full batch. "
            "Continue with `tune resume`, in a new allocation or with more --time or --gpu-hours."
        )
    if summary.standings.ranked:
        return "layouts ran, but none of them can win. The notes above say why."
    untried = len(summary.ending.candidates.untried)
    verdict = "no layout ran."
    if any(trial.state == "pruned" for trial in summary.standings.trials):
        verdict = "nothing fits so far." if untried else "nothing fits."
    steps = advice(summary.standings, untried)
    return "\n".join([f"{verdict} What would help:", *(f"  {step}" for step in steps)])
