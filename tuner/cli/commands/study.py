"""The commands that read a study."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tuner.cli import options
from tuner.cli.display.prose import notify


def status(
    study: options.StudyArgument,
    as_csv: options.Csv = False,
    as_markdown: options.Markdown = False,
    as_json: options.Json = False,
) -> None:
    """Show a study's trials and the best so far, also while it runs."""
    from tuner.api.outputs import has_only_imports, status_json
    from tuner.cli.display.ranking import show_ranking
    from tuner.cli.display.runs import chosen_format, show_runs
    from tuner.importers.files import runs_of_study
    from tuner.results.ranking import read_ranking
    from tuner.store.folder import StudyFolder

    form, folder = chosen_format(csv=as_csv, markdown=as_markdown, json=as_json), StudyFolder(study)
    if as_json:
        typer.echo(status_json(folder))
    elif as_csv or as_markdown or has_only_imports(folder):
        show_runs(runs_of_study(folder), form)
    else:
        show_ranking(read_ranking(folder), folder, as_json)


def export(
    context: typer.Context,
    study: options.StudyArgument,
    output: options.OutputFile = None,
    trial: Annotated[
        int | None, typer.Option(metavar="N", help="Export this complete trial. Default: the best.")
    ] = None,
    launcher: Annotated[
        Literal["torchrun", "deepspeed", "slurm", "pbs", "sge", "flags", "json"],
        typer.Option(
            case_sensitive=False,
            metavar="NAME",
            help="Start the ranks with `torchrun`, `deepspeed`, `slurm`, `pbs` or `sge`; or write "
            "only `flags`, or `json`. Default: torchrun.",
        ),
    ] = "torchrun",
) -> None:
    """Write the best layout's launch script. A command after `--` names another trainer for it."""
    from tuner.api import outputs
    from tuner.store.folder import StudyFolder

    path = None if str(output) in ("-", "/dev/stdout") else output
    command = options.trainers_command(context)
    script = outputs.export(StudyFolder(study), path, trial, launcher, command, notify)
    if path is None:
        typer.echo(script, nl=False)


def report(
    study: options.StudyArgument,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE.html",
            help="Write to this file. Default: report.html in DIR.",
        ),
    ] = None,
    tokens: Annotated[
        str | None,
        typer.Option(
            "--tokens",
            "--samples",
            metavar="N",
            help="Give the run's length, for its days and GPU-hours. Default: the study's, else "
            "300B tokens or 100M samples.",
        ),
    ] = None,
) -> None:
    """Write the study as one page, which needs no network."""
    from tuner.api import outputs
    from tuner.store.folder import StudyFolder

    outputs.report(StudyFolder(study), output, tokens, notify)
