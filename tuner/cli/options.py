"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from tuner.errors import InputError
from tuner.spec.units import parse_size_mib

_COMMAND = "tune.command"
StudyArgument = Annotated[Path, typer.Argument(metavar="DIR", help="The study folder.")]
Json = Annotated[bool, typer.Option("--json", help="Write JSON alone to stdout.")]
Trials = Annotated[
    int | None,
    typer.Option(min=1, max=2**24, metavar="N", help="The study's total of search trials."),
]
Address = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="A running Ray cluster; `local` for a private one. Default: RAY_ADDRESS, else local.",
    ),
]
SpecArgument = Annotated[str, typer.Argument(metavar="SPEC", help="A preset, or a YAML file.")]
OptionalSpec = Annotated[
    str | None,
    typer.Argument(
        metavar="[SPEC] [-- COMMAND]", help="A preset or a file; your trainer's command."
    ),
]
TableArgument = Annotated[Path, typer.Argument(metavar="TABLE.csv", help="A row for each run.")]
Gpus = Annotated[int, typer.Option(min=1, max=2**20, metavar="N", help="Devices to train on.")]
Gbs = Annotated[
    int | None,
    typer.Option(min=1, max=2**24, metavar="N", help="The global batch, over the spec's."),
]
Memory = Annotated[
    str | None, typer.Option(metavar="SIZE", help="Cap each rank's memory, as in 16GiB.")
]
Sampler = Annotated[str, typer.Option(metavar="NAME", help="guided, tpe, random or grid.")]
Seed = Annotated[int, typer.Option(metavar="N", help="For the random and tpe samplers.")]
KeepGoing = Annotated[
    bool, typer.Option("--keep-going", help="Spend the whole budget, however little it promises.")
]
OtherHardware = Annotated[
    str | None,
    typer.Option("--hardware", metavar="NAME", help="A profile or a file, over the gpu column."),
]


def memory_mib(memory: str | None) -> float | None:
    try:
        return None if memory is None else parse_size_mib(memory)
    except ValueError as error:
        raise InputError(f"--memory: {error}.") from None


class TakesCommand(TyperCommand):
    """Keeps what follows `--` apart from tune's own arguments."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args and self.name in ("run", "init", "export"):
            place = args.index("--")
            args, ctx.meta[_COMMAND] = args[:place], args[place + 1 :]
        return super().parse_args(ctx, args)


def trainers_command(context: typer.Context) -> list[str]:
    return list(context.meta.get(_COMMAND, ()))
