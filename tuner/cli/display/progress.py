"""A search with live progress, and then its result."""

import shlex

import typer

from tuner.cli import STARTED
from tuner.cli.display.activity import Activity, Task, showing
from tuner.cli.display.console import console, seconds
from tuner.cli.display.ranking import show_ranking, verdict
from tuner.errors import TuneError
from tuner.records import Phase
from tuner.results.notes import advice
from tuner.search.running import Event, Notice, Stage, Stepped, TrialEnded, TrialStarted
from tuner.spec.job import Request
from tuner.store.folder import StudyFolder
from tuner.study.session import Summary, run_study


def search(request: Request, folder: StudyFolder, as_json: bool) -> None:
    """Runs a study with live progress and prints its ranking. Raises if it has no best layout."""
    notices, progress = console(stderr=True), None
    resume = f"tune resume {shlex.quote(str(folder.path))}"
    try:
        with showing(notices, "opening the study") as activity:
            progress = Progress(activity, folder)
            summary = run_study(request, folder, progress, STARTED)
    except KeyboardInterrupt:
        notices.print("Interrupted." + f" Continue with: {resume}" * folder.holds_a_study())
        raise typer.Exit(130) from None
    except (TuneError, OSError):
        if progress and progress.phase:
            notices.print(f"Stopped. Every finished trial is saved. Continue with: {resume}")
        raise
    ruled_out = len(summary.ending.candidates.ruled_out)
    skipped = f" Running out of memory ruled out {ruled_out} untried layouts." if ruled_out else ""
    if rejected := len(summary.ending.candidates.rejected):
        skipped += f" Other failures ruled out {rejected} that should fail alike."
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


class Progress:
    """Shows a search's events. `folder` is the study's, so that a failure can name its log."""

    def __init__(self, activity: Activity, folder: StudyFolder) -> None:
        self._activity, self._folder = activity, folder
        self.phase: Phase | None = None  # of the latest trial

    def __call__(self, event: Event) -> None:
        activity = self._activity
        match event:
            case Notice(text):
                activity.say(text)
            case Stage(name):
                activity.stage = Task(name)
            case TrialStarted():
                self._start(event)
            case Stepped(trial, step) if task := activity.tasks.get(trial.number):
                task.state = f"step {step.number} took {seconds(step.step_s)} s"
            case TrialEnded(trial):
                task = activity.tasks.pop(trial.number)
                activity.stage = Task(activity.stage.name)
                if activity.is_live:
                    activity.say(task.heading)
                label = "" if activity.is_live else f"{task.name}: "
                activity.say(f"    {label}{verdict(trial, self._folder)}", style="dim")

    def _start(self, started: TrialStarted) -> None:
        trial, activity = started.trial, self._activity
        self.phase, name = trial.phase, f"trial {trial.number}"
        place = f"{started.place}/{started.budget}"
        place = f"final {started.place}" if trial.phase == "confirm" else place
        heading = f"[{place}] {name}: {trial.layout}"
        activity.tasks[trial.number] = Task(name, "still starting", heading)
        if not activity.is_live:
            activity.say(heading)
