"""What `run` and `resume` share: search with live progress, then show the result."""

import shlex

import typer

from tuner.cli.display import show_standings
from tuner.cli.output import console
from tuner.cli.progress import live_progress
from tuner.errors import TuneError
from tuner.results.advice import advice
from tuner.session import Summary, run_study
from tuner.spec.job import Request
from tuner.store.folder import StudyFolder


def search(request: Request, folder: StudyFolder, as_json: bool) -> None:
    notices = console(stderr=True)
    try:
        with live_progress(notices, folder) as listener:
            summary = run_study(request, folder, listener)
    except KeyboardInterrupt:
        resume = f" Continue with: tune resume {shlex.quote(str(folder.path))}"
        notices.print(f"Interrupted.{resume if folder.holds_a_study() else ''}")
        raise typer.Exit(130) from None
    ruled_out = len(summary.ending.candidates.ruled_out)
    skipped = f" Running out of memory ruled out {ruled_out} untried layouts." if ruled_out else ""
    notices.print(f"Stopped: {summary.ending.reason}.{skipped}")
    show_standings(summary.standings, folder, as_json)
    if summary.standings.best is None:
        raise TuneError(_no_result(summary))
    (notices if as_json else console()).print(f"Launch script: {folder.script}")


def _no_result(summary: Summary) -> str:
    untried = len(summary.ending.candidates.untried)
    verdict = "no layout ran."
    if any(trial.state == "pruned" for trial in summary.standings.trials):
        verdict = "nothing fits so far." if untried else "nothing fits."
    steps = advice(summary.standings, untried)
    return "\n".join([f"{verdict} What would help:", *(f"  {step}" for step in steps)])
