from pathlib import Path
from typing import Annotated

import typer

from tuner.cli import options
from tuner.errors import InputError, TuneError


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
    as_markdown: options.Markdown = False,
    as_json: options.Json = False,
) -> None:
    """Set studies, tables or builds side by side, case by case."""
    from tuner.cli.compare_display import show_comparison, to_json
    from tuner.cli.runs import one_format, read_reporting
    from tuner.results.comparison import Comparison
    from tuner.results.sides import cases_of, sides_of

    form = one_format(markdown=as_markdown, json=as_json)
    if min_ratio is not None and not 0 < min_ratio < 1e6:
        raise InputError(f"--min-ratio: must be a number above 0, such as 0.95, not {min_ratio}.")
    by_source = {}
    for path in sources:
        runs = [each.run for each in read_reporting(path)]
        name = str(path) + " again" * (str(path) in by_source)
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
