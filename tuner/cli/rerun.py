from pathlib import Path
from typing import Annotated

import typer

from tuner.cli import options
from tuner.errors import InputError


def rerun(
    context: typer.Context,
    source: options.StudyArgument,
    study: Annotated[Path, typer.Option(metavar="DIR", help="The new study.")],
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="For every rank. May be repeated."),
    ] = None,
    top: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Only the fastest. Default: all that ran."),
    ] = None,
    address: options.Address = None,
    as_json: options.Json = False,
) -> None:
    """Run a study's layouts again: in this installation, with --env, or by a COMMAND after `--`."""
    from tuner.cli.searching import search
    from tuner.export.transfer import request_to_rerun
    from tuner.results.standings import Standings
    from tuner.store.folder import StudyFolder
    from tuner.store.study import read_trials

    if study.resolve() == source.resolve():
        raise InputError(f"--study: {study} is the study to run again. Name a new folder.")
    if wrong := [each for each in env or () if "=" not in each]:
        raise InputError(f"--env: {wrong[0]!r} is not of the form NAME=VALUE.")
    folder = StudyFolder(source)
    standings = Standings(folder.read_job(), tuple(read_trials(folder)))
    placed = [each.entrant for each in standings.verdict.placings] if standings.verdict else []
    first = [each for each in placed if not each.is_baseline or each is placed[0]]
    layouts = list(dict.fromkeys(each.layout for each in (*first, *standings.ranked)))[:top]
    if not layouts:
        raise InputError(f"no layout has run in {source}. Continue it with `tune resume`.")
    variables = dict(each.split("=", 1) for each in env or ())
    request = request_to_rerun(standings.job, layouts, variables, options.trainers_command(context))
    search(
        request.model_copy(update={"address": address or request.address}),
        StudyFolder(study),
        as_json,
    )
