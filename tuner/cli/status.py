from typing import Annotated

import typer

from tuner.cli.options import Json, StudyArgument
from tuner.errors import InputError


def status(
    study: StudyArgument,
    as_csv: Annotated[bool, typer.Option("--csv", help="Write a row a trial, as CSV.")] = False,
    as_json: Json = False,
) -> None:
    """Show a study's trials and the best so far, also while it runs."""
    from tuner.cli.display import show_standings
    from tuner.results.formats import to_rows
    from tuner.results.standings import Standings
    from tuner.store.folder import StudyFolder
    from tuner.store.study import read_trials
    from tuner.tables.writing import to_csv

    if as_csv and as_json:
        raise InputError("give --csv or --json, not both.")
    folder = StudyFolder(study)
    standings = Standings(folder.read_job(), tuple(read_trials(folder)))
    if as_csv:
        typer.echo(to_csv(to_rows(standings)), nl=False)
    else:
        show_standings(standings, folder, as_json)
