"""The commands that read a study."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tuner.cli import options
from tuner.errors import InputError, TuneError


def status(
    study: options.StudyArgument,
    as_csv: options.Csv = False,
    as_markdown: options.Markdown = False,
    as_json: options.Json = False,
) -> None:
    """Show a study's trials and the best so far, also while it runs."""
    from tuner.cli.display.ranking import show_ranking
    from tuner.cli.display.runs import chosen_format, show_runs
    from tuner.importers.files import runs_of_study
    from tuner.results.formats import imported_to_json
    from tuner.results.ranking import read_ranking
    from tuner.store.folder import StudyFolder

    form, folder = chosen_format(csv=as_csv, markdown=as_markdown, json=as_json), StudyFolder(study)
    has_only_imports = folder.imported.exists() and not folder.holds_a_study()
    if has_only_imports and as_json:
        typer.echo(imported_to_json(folder))
    elif has_only_imports or as_csv or as_markdown:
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
    from tuner.cli.display.console import write_over
    from tuner.export.script import launch_script
    from tuner.export.transfer import for_command
    from tuner.results.ranking import read_ranking
    from tuner.store.folder import StudyFolder
    from tuner.trainers.pinning import on_resuming

    folder = StudyFolder(study)
    ranking = read_ranking(folder)
    if trial is None:
        if ranking.best is None:
            raise TuneError(
                f"no layout has run at the full batch in {study} yet. "
                "Continue it with `tune resume`, or name a trial with --trial."
            )
        if ranking.verdict is None:
            typer.echo("This is the best so far. `tune resume` will confirm a winner.", err=True)
        trial = ranking.best.number
    chosen = next((each for each in ranking.trials if each.number == trial), None)
    if chosen is None:
        raise InputError(f"--trial: {study} has no trial {trial}. `tune status` lists them.")
    if chosen.measurement is None:
        raise InputError(
            f"--trial: trial {trial} has no measurement ({chosen.outcome or 'running'}). "
            f"Choose a complete one; {folder.trial(trial) / 'trial.sh'} repeats this one."
        )
    command = options.trainers_command(context)
    other = for_command(ranking.job, chosen.layout, command) if command else None
    script = launch_script(ranking, chosen, launcher, other)
    if launcher == "flags":  # they have no header to say it
        job = other or ranking.job
        for note in on_resuming(job.spec, job.gpus, chosen.layout):
            typer.echo(note, err=True)
    if output is None or str(output) in ("-", "/dev/stdout"):
        typer.echo(script, nl=False)
        return
    write_over(output, script, folder, executable=launcher not in ("flags", "json"))
    typer.echo(f"Wrote {output}: trial {trial}, {chosen.layout}", err=True)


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
    from tuner.cli.display.console import write_over
    from tuner.report.page import report_of
    from tuner.spec.units import parse_amount
    from tuner.store.folder import StudyFolder

    amount = options.parse_flag("--tokens or --samples", tokens, parse_amount)
    folder, output = StudyFolder(study), output or study / "report.html"
    write_over(output, report_of(folder, amount), folder)
    typer.echo(f"Wrote {output}", err=True)
