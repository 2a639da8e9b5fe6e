"""The commands that read runs from elsewhere: logs and tables."""

import json
from pathlib import Path

import typer

from tuner.api.declaring import ARGUMENTS, OTHER, REQUIRED
from tuner.cli.options import CSV, JSON, MARKDOWN
from tuner.errors import TuneError
from tuner.spec.units import counted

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
_COLUMNS = OTHER.repeated(
    "HEADING=COLUMN",
    "Say what a table's heading means, as in 'Micro Bsz=mbs', 'Iter=step_ms' or 'Loss=ignore'. "
    "May be repeated.",
)
_STEP_TIME = OTHER.option("REGEX", "Read any other log: its group is a step's seconds.")


def import_(
    files: tuple[Path, ...] = ARGUMENTS.repeated(
        "FILE...", "Logs, tables, folders; - for stdin.", default=REQUIRED
    ),
    study: Path | None = OTHER.option("DIR", "Add the runs to this study, old or new."),
    column: tuple[str, ...] = _COLUMNS,
    step_time: str | None = _STEP_TIME,
    as_csv: bool = CSV,
    as_markdown: bool = MARKDOWN,
    as_json: bool = JSON,
) -> None:
    """Read old results: training logs, and tables as they were pasted."""
    from tuner.cli.display.runs import chosen_format, read_and_report_skips, show_runs
    from tuner.importers.files import Hints
    from tuner.store.folder import StudyFolder
    from tuner.store.imported import add_imported

    form = chosen_format(csv=as_csv, markdown=as_markdown, json=as_json)
    read = read_and_report_skips(files, Hints.parse(step_time, column))
    imported = [each for own in read for each in own]
    if study:
        new = add_imported(StudyFolder(study), [each.run for each in imported])
        known = f" It had the other {len(imported) - new} already." * (new < len(imported))
        typer.echo(f"Added {counted(new, 'run')} to {study}.{known}", err=True)
    if form != "json":
        # A run from a log has no case name, so it takes its file's.
        named = (
            each.run if each.steps_s is None else each.run.model_copy(update={"case": each.file})
            for each in imported
        )
        show_runs(list(named), form)
        return
    for each in imported:
        run, where = each.run, {"file": each.file} | ({"line": each.line} if each.line else {})
        always = {"build": run.build or None, "samples_per_s": run.samples_per_s}
        steps = {} if each.steps_s is None else {"steps_s": each.steps_s}
        typer.echo(json.dumps(where | run.model_dump(exclude_defaults=True) | always | steps))


def compare(
    sources: tuple[Path, ...] = ARGUMENTS.repeated(
        "A [B...]", "Studies, tables or logs. A is the one to judge.", default=REQUIRED
    ),
    build: tuple[str, ...] = OTHER.repeated(
        "NAME", "Take only these builds, in this order. May be repeated."
    ),
    min_ratio: float | None = OTHER.option(
        "R", "Exit with 1 if A is below this share of another's speed.", limits={"gt": 0, "lt": 1e6}
    ),
    column: tuple[str, ...] = _COLUMNS,
    step_time: str | None = _STEP_TIME,
    as_markdown: bool = MARKDOWN,
    as_json: bool = JSON,
) -> None:
    """Set studies, tables or builds side by side, case by case."""
    from tuner.cli.display.comparison import show_comparison, to_json
    from tuner.cli.display.runs import chosen_format, read_and_report_skips
    from tuner.importers.files import Hints
    from tuner.results.comparison import Comparison
    from tuner.results.sides import cases_of, sides_of

    form = chosen_format(markdown=as_markdown, json=as_json)
    by_source = {}
    read = read_and_report_skips(sources, Hints.parse(step_time, column))
    for path, imported in zip(sources, read, strict=True):
        runs = [each.run for each in imported]
        name = str(path)
        while name in by_source:
            name += " again"
        by_source[name] = [run for run in runs if run.source != "imported"] or runs
    sides = sides_of(by_source, build)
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
    logs: tuple[Path, ...] = ARGUMENTS.repeated(
        "LOG...", "One run's log, or one for each rank.", default=REQUIRED
    ),
    as_json: bool = JSON,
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
