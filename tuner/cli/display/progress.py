"""A search with live progress, and then its result."""

import shlex

import typer

from tuner.cli import STARTED
from tuner.cli.display.activity import Activity, Task, showing
from tuner.cli.display.console import notify, say, seconds
from tuner.cli.display.ranking import show_ranking
from tuner.errors import TuneError
from tuner.records import Phase
from tuner.search.running import Event, Stage, Stepped, TrialEnded, TrialStarted
from tuner.spec.job import Request
from tuner.store.folder import StudyFolder
from tuner.study.session import run_study
from tuner.study.telling import outcome_of
from tuner.study.watching import Reread


def search(
    request: Request, folder: StudyFolder, as_json: bool, reread: Reread | None = None
) -> None:
    """Runs a study with live progress and prints its ranking. Raises if it has no best layout."""
    progress = None
    resume = f"tune resume {shlex.quote(str(folder.path))}"
    try:
        with showing("opening the study") as activity:
            progress = Progress(activity, folder)
            summary = run_study(request, folder, progress, STARTED, reread)
    except KeyboardInterrupt:
        notify("Interrupted." + f" Continue with: {resume}" * folder.holds_a_study())
        raise typer.Exit(130) from None
    except (TuneError, OSError):
        if progress and progress.phase:
            notify(f"Stopped. Every finished trial is saved. Continue with: {resume}")
        raise
    show_ranking(summary.ranking, folder, as_json)
    if summary.failure:
        raise TuneError(summary.failure)
    (notify if as_json else say)(f"Launch script: {folder.script}")


class Progress:
    """Shows a search's events. `folder` is the study's, so that a failure can name its log."""

    def __init__(self, activity: Activity, folder: StudyFolder) -> None:
        self._activity, self._folder = activity, folder
        self.phase: Phase | None = None  # of the latest trial

    def __call__(self, event: Event) -> None:
        activity = self._activity
        match event:
            case str():
                activity.say(event)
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
                activity.say(f"    {label}{outcome_of(trial, self._folder)}", style="dim")

    def _start(self, started: TrialStarted) -> None:
        trial, activity = started.trial, self._activity
        self.phase, name = trial.phase, f"trial {trial.number}"
        place = f"{started.place}/{started.budget}"
        place = f"final {started.place}" if trial.phase == "confirm" else place
        heading = f"[{place}] {name}: {trial.layout}"
        activity.tasks[trial.number] = Task(name, "still starting", heading)
        if not activity.is_live:
            activity.say(heading)
