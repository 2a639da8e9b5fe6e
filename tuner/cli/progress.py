"""Live progress: a line for each trial, and on a terminal a spinner for the one that runs."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.text import Text

from tuner.cli.display import verdict
from tuner.logs.readings import Step
from tuner.loop import Event, Listener, Notice, TrialEnded, TrialStarted
from tuner.store.folder import StudyFolder


@contextmanager
def live_progress(console: Console, folder: StudyFolder) -> Iterator[Listener]:
    spinner = console.status("", refresh_per_second=4)
    heading = ""

    def show(event: Event) -> None:
        nonlocal heading
        match event:
            case Notice(text):
                console.print(text)
            case TrialStarted(trial, place, budget):
                stage = "final " if trial.phase == "confirm" else ""
                heading = f"[{stage}{place}/{budget}] trial {trial.number}: {trial.layout}"
                spinner.update(Text(f"{heading}: starting"))
                if not console.is_terminal:
                    console.print(heading)
            case Step(number, step_s):
                spinner.update(Text(f"{heading}: step {number} took {step_s:.3g} s"))
            case TrialEnded(trial):
                spinner.update("")
                if console.is_terminal:
                    console.print(heading)
                console.print(f"    {verdict(trial, folder)}", style="dim")

    with spinner if console.is_terminal else nullcontext():
        yield show
