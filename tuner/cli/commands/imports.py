"""The commands that read runs from elsewhere: logs and tables."""

import json
from pathlib import Path
from typing import Annotated

import typer

from tuner.cli import options
from tuner.errors import InputError, TuneError

_MEANINGS = {
    "oom_device": "A device ran out of memory. Use a smaller mbs, recomputation, or more mp or pp.",
    "oom_host": "A host ran out of memory. Ask for more, or use fewer data loader workers.",
    "invalid_config": "The trainer refused this layout or batch.",
    "hang_timeout": "A rank waited too long. Look for one that stopped earlier, or a dead link.",
    "infra": "A device, the network, a disk or the scheduler failed. Run it again, elsewhere.",
    "numeric": "The loss or the gradients stopped being finite.",
    "user_error": "The command or its environment is wrong, whatever the layout.",
    "unknown": "It failed, in a way that tune does not know.",
    "none": "No failure shows in this log.",
}
_Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="HEADING=COLUMN",
        help="Say what a table's heading means, as in 'Micro Bsz=mbs', 'Iter=step_ms' or "
        "'Loss=ignore'. May be repeated.",
    ),
]
_StepTime = Annotated[
    str | None,
    typer.Option(metavar="REGEX", help="Read any other log: its group is a step's seconds."),
]


def import_(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Logs, tables, folders; - for stdin.")
    ],
    study: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Add the runs to this study, old or new.")
    ] = None,
    columns: _Columns = None,
    step_time: _StepTime = None,
    as_csv: options.Csv = False,
    as_markdown: options.Markdown = False,
    as_json: options.Json = False,
) -> None:
    """Read old results: training logs, and tables as they were pasted."""
    from tuner.cli.display.runs import chosen_format, read_and_report_skips, show_runs
    from tuner.importers.files import Hints
    from tuner.store.folder import StudyFolder
    from tuner.store.imported import add_imported

    form = chosen_format(csv=as_csv, markdown=as_markdown, json=as_json)
    read = read_and_report_skips(files, Hints.parse(step_time, columns or ()))
    imported = [each for own in read for each in own]
    if study:
        new = add_imported(StudyFolder(study), [each.run for each in imported])
        known = f" It had the other {len(imported) - new} already." * (new < len(imported))
        typer.echo(f"Added {new} runs to {study}.{known}", err=True)
    if form != "json":
        # A run from a log has no case name, so it takes its file's.
        named = ({"case": each.file} if each.steps_s is not None else {} for each in imported)
        show_runs(
            [each.run.model_copy(update=n) for each, n in zip(imported, named, strict=True)], form
        )
        return
    for each in imported:
        run, where = each.run, {"file": each.file} | ({"line": each.line} if each.line else {})
        always = {"build": run.build or None, "samples_per_s": run.samples_per_s}
        steps = {} if each.steps_s is None else {"steps_s": each.steps_s}
        typer.echo(json.dumps(where | run.model_dump(exclude_defaults=True) | always | steps))


def compare(
    sources: Annotated[
        list[Path],
        typer.Argument(metavar="A [B...]", help="Studies, tables or logs. A is the one to judge."),
    ],
    build: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Take only these builds, in this order. May be repeated."
        ),
    ] = None,
    min_ratio: Annotated[
        float | None,
        typer.Option(metavar="R", help="Exit with 1 if A is below this share of another's speed."),
    ] = None,
    columns: _Columns = None,
    step_time: _StepTime = None,
    as_markdown: options.Markdown = False,
    as_json: options.Json = False,
) -> None:
    """Set studies, tables or builds side by side, case by case."""
    from tuner.cli.display.comparison import show_comparison, to_json
    from tuner.cli.display.runs import chosen_format, read_and_report_skips
    from tuner.importers.files import Hints
    from tuner.results.comparison import Comparison
    from tuner.results.sides import cases_of, sides_of
    from tuner.tables.rows import Run

    form = chosen_format(markdown=as_markdown, json=as_json)
    if min_ratio is not None and not 0 < min_ratio < 1e6:
        raise InputError(f"--min-ratio: must be a number above 0, such as 0.95, not {min_ratio}.")
    by_source: dict[str, list[Run]] = {}
    read = read_and_report_skips(sources, Hints.parse(step_time, columns or ()))
    for path, imported in zip(sources, read, strict=True):
        runs = [each.run for each in imported]
        name = str(path)
        while name in by_source:
            name += " again"
        by_source[name] = [run for run in runs if run.source != "imported"] or runs
    sides = sides_of(by_source, build or ())
    comparison = Comparison(list(sides), cases_of(sides))
    failures = [] if min_ratio is None else comparison.below(min_ratio)
    if as_json:
        typer.echo(to_json(comparison, failures))
    else:
        show_comparison(comparison, form)
    if failures:
        raise TuneError("\n  ".join([f"below --min-ratio {min_ratio:g}:", *failures]))
    if not comparison.ratios:
        raise TuneError(
            f"no case has run both in {comparison.sides[0]} and elsewhere. "
            "`tune rerun` runs a study's layouts again."
        )


def diagnose(
    logs: Annotated[
        list[Path], typer.Argument(metavar="LOG...", help="One run's log, or one for each rank.")
    ],
    as_json: options.Json = False,
) -> None:
    """Say why a run failed."""
    from tuner.logs.errors.failures import Classifier
    from tuner.logs.lines import lines_of

    classifier = Classifier()
    for rank, path in enumerate(logs):
        for line in lines_of(path):
            classifier.feed(rank, line)
    cause = classifier.root_cause
    kind, is_suspected = (
        (cause.pattern.outcome, cause.pattern.is_suspected) if cause else ("none", False)
    )
    if as_json:
        evidence = cause and cause.line
        typer.echo(json.dumps({"kind": kind, "evidence": evidence, "suspected": is_suspected}))
        return
    typer.echo(f"{kind}{' (suspected)' if is_suspected else ''}: {_MEANINGS[kind]}")
    if cause:
        typer.echo(f"{logs[cause.rank]}: {cause.line}")
        if cause.pattern.fix:
            typer.echo(f"Fix: {cause.pattern.fix}.")
