from pathlib import Path
from typing import Annotated

import typer

from tuner.cli import options
from tuner.errors import InputError


def init(
    context: typer.Context,
    gpus: options.Gpus,
    spec: options.OptionalSpec = None,
    gbs: options.Gbs = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: stdout.")
    ] = None,
) -> None:
    """Write the spec that `run` would use with these arguments, for you to edit."""
    from tuner.export.spec_file import to_yaml
    from tuner.trainers.specs import load_spec

    text = to_yaml(load_spec(spec, options.trainers_command(context), gpus, gbs), gpus)
    if output is None:
        typer.echo(text, nl=False)
        return
    try:
        with output.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"-o: {output} exists. Give another name, or remove it.") from None
    typer.echo(f"Wrote {output}. Next: tune run {output} --gpus {gpus}", err=True)
