"""What `predict` and `replay` share: a table's rows, each with its hardware."""

from pathlib import Path

import typer

from tuner.errors import InputError
from tuner.predict.cases import Case, case_of_row, profile_of_row
from tuner.spec.profile import STAND_BY, load_profile, profiles
from tuner.tables.reading import read_table
from tuner.tables.rows import Row


def read_cases(
    path: Path, hardware: str | None, *, will_learn: bool = False
) -> tuple[list[Row], list[Case]]:
    """A search `will_learn` an unknown device's speed from its trials; a prediction cannot."""
    profile = load_profile(hardware) if hardware else None
    rows = read_table(path)
    unknown = [] if profile else [row.gpu for row in rows if profile_of_row(row) is None]
    for gpu in dict.fromkeys(unknown):
        if not will_learn:
            raise InputError(
                f"{path}: gpu: there is no profile for {gpu!r}. Give --hardware with a file of "
                f"its figures, or with the nearest of: {', '.join(profiles())}."
            )
        typer.echo(f"There is no profile for {gpu!r}; starting from {STAND_BY}'s rates.", err=True)
    return rows, [case_of_row(row, profile) for row in rows]
