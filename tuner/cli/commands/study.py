"""The commands that read a study."""

from pathlib import Path

import typer

from tuner.api.options import ExportOptions, ReportOptions
from tuner.cli.display.console import notify
from tuner.cli.options import CSV, JSON, MARKDOWN, STUDY


def status(
    study: Path = STUDY, as_csv: bool = CSV, as_markdown: bool = MARKDOWN, as_json: bool = JSON
) -> None:
    """Show a study's trials and the best so far, also while it runs."""
    from tuner.api.outputs import status_json
    from tuner.cli.display.ranking import show_ranking
    from tuner.cli.display.runs import chosen_format, show_runs
    from tuner.importers.files import runs_of_study
    from tuner.results.ranking import read_ranking
    from tuner.store.folder import StudyFolder

    form, folder = chosen_format(csv=as_csv, markdown=as_markdown, json=as_json), StudyFolder(study)
    if as_json:
        typer.echo(status_json(folder))
    elif form or folder.has_only_imports():
        show_runs(runs_of_study(folder), form)
    else:
        show_ranking(read_ranking(folder), folder, as_json)


def export(options: ExportOptions, study: Path = STUDY) -> None:
    """Write the best layout's launch script. A command after `--` names another trainer for it."""
    from tuner.api import outputs

    if str(options.output) in ("-", "/dev/stdout"):
        options.output = None
    script = outputs.export(study, options, notify)
    if options.output is None:
        typer.echo(script, nl=False)


def report(options: ReportOptions, study: Path = STUDY) -> None:
    """Write the study as one page, which needs no network."""
    from tuner.api import outputs

    outputs.report(study, options, notify)
