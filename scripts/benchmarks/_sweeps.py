"""Tables of published sweeps, as the benchmarks take them."""

import argparse
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from tuner.tables.reading import read_table
from tuner.tables.rows import Row

Tables = dict[str, list[Row]]


def add_tables_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tables", nargs="+", type=Path, metavar="TABLE.csv")


def read_tables(paths: Iterable[Path]) -> Tables:
    return {path.stem: read_table(path) for path in paths}


def sweeps_of(rows: Iterable[Row]) -> list[list[Row]]:
    sweeps = defaultdict(list)
    for row in rows:
        sweeps[row.sweep].append(row)
    return list(sweeps.values())
