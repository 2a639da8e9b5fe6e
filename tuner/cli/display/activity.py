"""Signs of life during long work: a live view on a terminal, and now and then a line in a log."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from tuner.cli.display.console import console, say
from tuner.errors import Passing
from tuner.spec.units import clock

SILENCE_S = 30.0  # the longest that a log goes without a line


@dataclass
class Task:
    """Work under way, whose `state` changes as it goes."""

    name: str
    state: str = ""
    heading: str = ""  # shown above it in the live view
    began: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        state = f", {self.state}" if self.state else ""
        return f"    {self.name}: {clock(time.monotonic() - self.began)} so far{state}"


class Activity:
    """The tasks under way, and the lines printed meanwhile. Any thread may use it."""

    def __init__(self, out: Console, stage: str) -> None:
        self._out, self._said_at = out, time.monotonic()
        # FORCE_COLOR makes Rich take a log for a terminal, and jobs inherit it.
        self.is_live = out.is_interactive and out.file.isatty()
        self.stage = Task(stage)  # shown while there is no other task
        self.tasks: dict[int, Task] = {}

    def say(self, text: str, style: str | None = None) -> None:
        """Prints lines that stay, unless they are `Passing` and the live view can show them."""
        if isinstance(text, Passing):
            self.stage = Task(text)
            if self.is_live:
                return
        self._said_at = time.monotonic()
        say(text, style, self._out)

    def view(self) -> RenderableType:
        """Returns the live view."""
        lines = (line for task in self._under_way() for line in (task.heading, str(task)) if line)
        return Text("\n".join(lines), no_wrap=False, overflow="fold")

    def break_silences(self, ended: threading.Event) -> None:
        """Prints the tasks whenever nothing has been printed for `SILENCE_S`, until `ended`."""
        while not ended.wait(self._said_at + SILENCE_S - time.monotonic()):
            if time.monotonic() >= self._said_at + SILENCE_S:
                self.say("\n".join(map(str, self._under_way())))

    def _under_way(self) -> tuple[Task, ...]:
        return tuple(self.tasks.values()) or (self.stage,)


@contextmanager
def showing(stage: str, out: Console | None = None) -> Iterator[Activity]:
    """Shows that the block is at work, at first on `stage`. `out` defaults to standard error."""
    out = out or console(stderr=True)
    activity, ended = Activity(out, stage), threading.Event()
    if activity.is_live:
        with Live(console=out, get_renderable=activity.view, transient=True):
            yield activity
        return
    thread = threading.Thread(target=activity.break_silences, args=(ended,), daemon=True)
    thread.start()
    try:
        yield activity
    finally:
        ended.set()
        thread.join()
