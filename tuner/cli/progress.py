"""Live progress: plain lines, and on a terminal a spinner for the trials that run."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from rich.console import Console
from rich.text import Text

from tuner.cli.display import verdict
from tuner.events import Event, Listener, Notice, Stepped, TrialEnded, TrialStarted
from tuner.store.folder import StudyFolder


@contextmanager
def live_progress(console: Console, folder: StudyFolder) -> Iterator[Listener]:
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
