import typer

from tuner.cli import options


def status(
    study: options.StudyArgument,
    as_csv: options.Csv = False,
    as_markdown: options.Markdown = False,
    as_json: options.Json = False,
) -> None:
    """Show a study's trials and the best so far, also while it runs."""
    from tuner.cli.display import show_standings
    from tuner.cli.runs import one_format, show_runs
    from tuner.results.formats import imported_to_json
    from tuner.results.importing import runs_of_study
    from tuner.results.standings import Standings
    from tuner.store.folder import StudyFolder
    from tuner.store.study import read_trials

    form, folder = one_format(csv=as_csv, markdown=as_markdown, json=as_json), StudyFolder(study)
    has_only_imports = folder.imported.exists() and not folder.holds_a_study()
    if has_only_imports and as_json:
        typer.echo(imported_to_json(folder))
    elif has_only_imports or as_csv or as_markdown:
        show_runs(runs_of_study(folder), form)
    else:
        show_standings(Standings(folder.read_job(), tuple(read_trials(folder))), folder, as_json)
