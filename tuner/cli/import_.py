import json
from pathlib import Path
from typing import Annotated

import typer

from tuner.cli import options


def import_(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Logs, tables, folders; - for stdin.")
    ],
    study: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Add the runs to this study, old or new.")
    ] = None,
    as_csv: options.Csv = False,
    as_markdown: options.Markdown = False,
    as_json: options.Json = False,
) -> None:
    """Read old results: training logs, and tables as they were pasted."""
    from tuner.cli.runs import one_format, read_reporting, show_runs
    from tuner.store.folder import StudyFolder
    from tuner.store.imported import add_imported

    form = one_format(csv=as_csv, markdown=as_markdown, json=as_json)
    found = [each for path in files for each in read_reporting(path)]
    if study:
        new = add_imported(StudyFolder(study), [each.run for each in found])
        known = f" It had the other {len(found) - new} already." * (new < len(found))
        typer.echo(f"Added {new} runs to {study}.{known}", err=True)
    if form != "json":
        # A log has no name but its file's.
        named = ({"case": each.file} if each.steps_s is not None else {} for each in found)
        show_runs(
            [each.run.model_copy(update=n) for each, n in zip(found, named, strict=True)], form
        )
        return
    for each in found:
        run, where = each.run, {"file": each.file} | ({"line": each.line} if each.line else {})
        always = {"build": run.build or None, "samples_per_s": run.samples_per_s}
        steps = {} if each.steps_s is None else {"steps_s": each.steps_s}
        typer.echo(json.dumps(where | run.model_dump(exclude_defaults=True) | always | steps))
