from pathlib import Path
from typing import Annotated

import typer

from tuner.cli import options
from tuner.errors import InputError


def report(
    study: options.StudyArgument,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE.html", help="Default: report.html in DIR."),
    ] = None,
    tokens: Annotated[
        str | None,
        typer.Option(
            "--tokens",
            "--samples",
            metavar="N",
            help="To train on. Default: 300B, or 100M samples.",
        ),
    ] = None,
) -> None:
    """Write the study as one page, which needs no network."""
    from tuner.cli.output import write_over
    from tuner.report.page import report_of
    from tuner.spec.units import parse_amount
    from tuner.store.folder import StudyFolder

    try:
        amount = None if tokens is None else parse_amount(tokens)
    except ValueError as error:
        raise InputError(f"--tokens: {error}.") from None
    folder, output = StudyFolder(study), output or study / "report.html"
    write_over(output, report_of(folder, amount), folder)
    typer.echo(f"Wrote {output}", err=True)
