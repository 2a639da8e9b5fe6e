"""The `tune` program. Commands import what they need as they run, so that help is instant."""

import gc
import signal
import sys
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

import typer

import tuner
from tuner.cli.commands.doctor import doctor
from tuner.cli.commands.imports import compare, diagnose, import_
from tuner.cli.commands.planning import plan, predict, replay
from tuner.cli.commands.profile import profile
from tuner.cli.commands.search import init, rerun, resume, run
from tuner.cli.commands.study import export, report, status
from tuner.cli.commands.submit import Submit, submit
from tuner.cli.display.console import notify
from tuner.cli.help import GroupedCommands
from tuner.cli.options import TakesCommand, for_typer
from tuner.cli.streams import outlast_readers
from tuner.errors import TuneError

_COMMANDS: dict[str, tuple[Callable[..., None], ...]] = {
    "Tune a job": (run, submit, resume, init),
    "Use the result": (status, export, report),
    "Predict, with no GPU": (plan, predict, replay),
    "Read and compare other runs": (import_, compare, rerun),
    "Find a fault": (profile, doctor, diagnose),
}

app = typer.Typer(
    cls=GroupedCommands,
    epilog="`tune COMMAND --help` describes a command and its options.",
    help="Find the fastest way to train a large model on a given set of GPUs.",
    add_completion=False,
    no_args_is_help=True,
    subcommand_metavar="COMMAND [ARGS]...",
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _purpose, _commands in _COMMANDS.items():
    for _command in _commands:
        _name = _command.__name__.rstrip("_")
        _class = Submit if _command is submit else TakesCommand
        app.command(_name, cls=_class, rich_help_panel=_purpose)(for_typer(_command))


@app.callback(invoke_without_command=True)
def _options(version: bool = typer.Option(False, "--version", help="Show the version.")) -> None:
    if version:
        typer.echo(f"tune {tuner.__version__}")
        raise typer.Exit


_GC_THRESHOLD = 50_000  # at the usual 700, a large space of layouts is scanned again and again
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _interrupt(number: int, frame: FrameType | None) -> NoReturn:
    # A second signal ends the program at once. The keepers then clean up, as after kill -9.
    for each in _STOP_SIGNALS:
        signal.signal(each, signal.SIG_DFL)
    raise KeyboardInterrupt


def main() -> None:
    """Runs the command line, and turns expected errors into a message and an exit status."""
    outlast_readers()
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, _interrupt)
    gc.set_threshold(_GC_THRESHOLD)
    try:
        app(prog_name="tune")
    except TuneError as error:
        _fail(str(error), error.exit_status)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        _fail(f"{where}{error.strerror or error}. Fix that and run the command again.", 2)


def _fail(message: str, exit_status: int) -> NoReturn:
    notify(f"tune: {message}")
    sys.exit(exit_status)
