"""Runs that were measured elsewhere. They are no trials, so they stay out of the journal."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from pydantic import ValidationError

from tuner.errors import InputError
from tuner.spec.fields import Frozen
from tuner.store.files import write_atomically
from tuner.store.folder import StudyFolder
from tuner.tables.rows import Run


class _Imported(Frozen):
    format: Literal[1]
    runs: tuple[Run, ...]


def read_imported(folder: StudyFolder) -> tuple[Run, ...]:
    """Reads the study's imported runs. A folder with none gives an empty tuple."""
    try:
        return _Imported.model_validate_json(folder.imported.read_bytes()).runs
    except (FileNotFoundError, NotADirectoryError):
        return ()
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"{folder.imported} cannot be read ({'.'.join(map(str, first['loc']))}: "
            f"{first['msg']}). Upgrade tune, or remove it and import again."
        ) from None


def add_imported(folder: StudyFolder, runs: Sequence[Run]) -> int:
    """Stores the runs and returns how many were new. Importing a file again adds nothing."""
    folder.refuse_if_taken()
    with folder.locked():
        earlier = read_imported(folder)
        marked = (run.model_copy(update={"source": "imported"}) for run in runs)
        new = list((Counter(marked) - Counter(earlier)).elements())
        stored = _Imported(format=1, runs=(*earlier, *new))
        write_atomically(folder.imported, stored.model_dump_json(exclude_defaults=True) + "\n")
    return len(new)
