"""Arguments that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from tuner.errors import InputError
from tuner.spec.units import LONGEST_S, parse_amount, parse_duration_s, parse_size_mib

_COMMAND = "tune.command"
StudyArgument = Annotated[Path, typer.Argument(metavar="DIR", help="The study folder.")]
Json = Annotated[bool, typer.Option("--json", help="Write JSON alone to stdout.")]
Csv = Annotated[bool, typer.Option("--csv", help="Write a row a run, as CSV.")]
Markdown = Annotated[bool, typer.Option("--markdown", help="Write a table to paste.")]
Trials = Annotated[
    int | None,
    typer.Option(min=1, max=2**24, metavar="N", help="The study's total of search trials."),
]
Time = Annotated[
    str | None,
    typer.Option(metavar="DURATION", help="The study's total of wall time, as in 2h or 1:30:00."),
]
GpuHours = Annotated[
    float | None, typer.Option(metavar="N", help="The study's total of GPU-hours.")
]
Tokens = Annotated[
    str | None,
    typer.Option(metavar="N", help="The run's length, as in 300B. A trial must pay within it."),
]
Samples = Annotated[str | None, typer.Option(metavar="N", help="The run's length in samples.")]
Parallel = Annotated[
    int | None,
    typer.Option(
        min=1, max=2**20, metavar="N", help="The most trials at once. Default: what fits."
    ),
]
Device = Annotated[
    Literal["cuda", "cpu"], typer.Option(case_sensitive=False, help="What each rank runs on.")
]
OutputFile = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: stdout.")
]
Address = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="A running Ray cluster; `local` for a private one. Default: RAY_ADDRESS, "
        "else the job's nodes, else local.",
    ),
]
OptionalSpec = Annotated[
    str | None,
    typer.Argument(
        metavar="[SPEC] [-- COMMAND]", help="A preset, a file or a hub id; your command."
    ),
]
TableArgument = Annotated[Path, typer.Argument(metavar="TABLE.csv", help="A row for each run.")]
Gpus = Annotated[int, typer.Option(min=1, max=2**20, metavar="N", help="Devices to train on.")]
Gbs = Annotated[
    int | None,
    typer.Option(min=1, max=2**24, metavar="N", help="The global batch, over the spec's."),
]
Seq = Annotated[
    int | None,
    typer.Option(min=1, max=2**24, metavar="N", help="The sequence's length, over the spec's."),
]
Memory = Annotated[
    str | None, typer.Option(metavar="SIZE", help="Cap each rank's memory, as in 16GiB.")
]
Sampler = Annotated[str, typer.Option(metavar="NAME", help="guided, tpe, random or grid.")]
Seed = Annotated[int, typer.Option(metavar="N", help="For the random and tpe samplers.")]
KeepGoing = Annotated[
    bool, typer.Option("--keep-going", help="Spend the whole budget, however little it promises.")
]
Capture = Annotated[
    bool, typer.Option("--capture", help="Take the command out of the shell script after `--`.")
]
NoAsk = Annotated[
    bool, typer.Option("--no-ask", help="Read the flags alone, and do not run the trainer to ask.")
]
Only = Annotated[
    str | None,
    typer.Option(metavar="KNOBS", help="Search only these, as in mbs,recompute. Pins the rest."),
]
NoSwitches = Annotated[
    bool, typer.Option("--no-switches", help="Leave overlaps, fusions and the like as they are.")
]
KeepCheckpoints = Annotated[
    bool, typer.Option("--keep-checkpoints", help="Only layouts that can load your checkpoint.")
]
OtherHardware = Annotated[
    str | None,
    typer.Option("--hardware", metavar="NAME", help="A profile or a file, over the gpu column."),
]


def parse_flag(flag: str, text: str | None, parse: Callable[[str], float]) -> float | None:
    """Parses a flag's value, if it was given. An error names the flag."""
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise InputError(f"{flag}: {error}.") from None


def memory_mib(memory: str | None) -> float | None:
    """Parses --memory into MiB, if it was given."""
    return parse_flag("--memory", memory, parse_size_mib)


def duration_s(text: str | None, flag: str) -> float | None:
    """Parses a flag's duration into seconds, if it was given, and checks its range."""
    seconds = parse_flag(flag, text, parse_duration_s)
    if seconds is not None and not 0 < seconds <= LONGEST_S:
        raise InputError(f"{flag}: must be above 0 and at most a year, not {text!r}.")
    return seconds


def budget(
    trials: int | None, time: str | None, gpu_hours: float | None, keep_going: bool
) -> dict[str, float | None]:
    """Checks the budget flags, and returns them as arguments for `Spec.overridden`."""
    if gpu_hours is not None and not 0 < gpu_hours <= 1e9:
        raise InputError(f"--gpu-hours: must be a number above 0, not {gpu_hours:g}.")
    limits = {"trials": trials, "time": duration_s(time, "--time"), "gpu_hours": gpu_hours}
    return limits | {"min_gain": 0.0 if keep_going else None}


def run_length(tokens: str | None, samples: str | None) -> dict[str, float | None]:
    """Parses --tokens and --samples, as arguments for `Spec.overridden`."""
    given = {"tokens": tokens, "samples": samples}
    return {name: parse_flag(f"--{name}", text, parse_amount) for name, text in given.items()}


class TakesCommand(TyperCommand):
    """A command that keeps the words after `--` apart from tune's own arguments."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Stores the words after `--` for `trainers_command`, and parses the rest."""
        if "--" in args and self.name in ("run", "init", "export", "submit", "rerun", "plan"):
            place = args.index("--")
            args, ctx.meta[_COMMAND] = args[:place], args[place + 1 :]
        return super().parse_args(ctx, args)


def trainers_command(context: typer.Context) -> list[str]:
    """Returns the user's training command: the words after `--`, if any."""
    return list(context.meta.get(_COMMAND, ()))
