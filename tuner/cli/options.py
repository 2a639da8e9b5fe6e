"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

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
