"""A comparison, for people and as JSON. `tuner.results.sides` defines its terms."""

import json
from dataclasses import asdict

import typer

from tuner.cli.display.console import printable
from tuner.results.comparison import Comparison, Ratio
from tuner.results.sides import Cell
from tuner.tables.writing import figure, markdown_table


def to_json(comparison: Comparison, failures: list[str]) -> str:
    """Returns the comparison as JSON. `failures` describes the cases that fail --min-ratio."""
    ratios = [
        {"case": each.case, "against": each.against, "ratio": each.value}
        | {"margin": each.margin, "within_noise": each.is_within_noise}
        for each in comparison.ratios
    ]
    return json.dumps(
        {
            "sides": comparison.sides,
            "cases": [
                {"case": case.name, "cells": {side: asdict(c) for side, c in case.cells.items()}}
                for case in comparison.cases
            ],
            "ratios": ratios,
            "outliers": [asdict(each) for each in comparison.outliers],
            "only_in": {side: comparison.only_in(side) for side in comparison.sides},
            "below_min_ratio": failures,
        }
    )


def show_comparison(comparison: Comparison, form: str | None) -> None:
    """Prints the sides case by case, as Markdown if `form` is "markdown" and else as text."""
    sides, shared = comparison.sides, [case for case in comparison.cases if len(case.cells) > 1]
    ratios = {(each.case, each.against): _relative(each) for each in comparison.ratios}
    cells = {(case.name, side): _cell(case.cells.get(side)) for case in shared for side in sides}
    for each in comparison.outliers:
        mark = f" ({each.figure} unusually {each.mark}, {each.deviation:+.0%})"
        cells[each.case, each.side] += mark
    if form == "markdown":
        headings = ["case", *sides, *(f"{sides[0]} against {side}" for side in sides[1:])]
        rows = [
            [case.name]
            + [cells[case.name, side] for side in sides]
            + [ratios.get((case.name, side), "-") for side in sides[1:]]
            for case in shared
        ]
        typer.echo(markdown_table(headings, rows))
        alone = [[name, side] for side in sides for name in comparison.only_in(side)]
        typer.echo(markdown_table(["case", "only in"], alone) if alone else "", nl=False)
        return
    lines = [f"Relative speed is that of {sides[0]}, over the side above it."]
    width = max(map(len, sides))
    for case in shared:
        lines += ["", case.name]
        for side in sides:
            lines.append(f"  {side:{width}}  {cells[case.name, side]}")
            if ratio := ratios.get((case.name, side)):
                lines.append(f"    {ratio}")
    for side in sides:
        if names := comparison.only_in(side):
            lines += ["", f"Only in {side}:", *(f"  {name}" for name in names)]
    typer.echo("\n".join(map(printable, lines)))


def _cell(cell: Cell | None) -> str:
    """Formats one side's result in one case: memory, step time and throughput, or its failure."""
    if cell is None or cell.status != "ok":
        return "-" if cell is None else "OOM" if cell.status == "oom" else cell.status
    parts = [f"{figure(cell.peak_mib)} MiB"] if cell.peak_mib else []
    parts += [_milliseconds(cell.step_s)] if cell.step_s else []
    parts += [f"{cell.samples_per_s:.2f} samples/s"] if cell.samples_per_s else []
    return " / ".join(parts) + " (extrapolated)" * (cell.source == "extrapolated")


def _milliseconds(seconds: float) -> str:
    """Formats a time given in seconds as milliseconds, with more decimals under 10 ms."""
    return f"{1000 * seconds:.1f} ms" if seconds >= 0.01 else f"{figure(1000 * seconds)} ms"


def _relative(ratio: Ratio) -> str:
    """Formats a speed ratio with its arithmetic and, where known, its noise interval."""
    first, other = ratio.first, ratio.other
    working = f"{figure(first.samples_per_s)} samples/s / {figure(other.samples_per_s)} samples/s"
    if first.step_s and other.step_s and abs(other.step_s / first.step_s - ratio.value) < 0.005:
        working = f"{_milliseconds(other.step_s)} / {_milliseconds(first.step_s)}"
    text = f"Relative speed: {ratio.value:.2f} (= {working})"
    if ratio.margin is None:
        return text
    low, high = ratio.value / (1 + ratio.margin), ratio.value * (1 + ratio.margin)
    verdict = "within" if ratio.is_within_noise else "beyond"
    return f"{text}, {verdict} the noise ({low:.2f} to {high:.2f})"
