"""Runs that were measured elsewhere. They are no trials, so they stay out of the journal."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from tuner.store.files import JsonFile
from tuner.store.folder import StudyFolder
from tuner.tables.rows import Run

_NAMES = ("case", "build", "model", "gpu")


class _Imported(JsonFile):
    fix = "Upgrade tune, or remove it and import again."
    runs: tuple[Run, ...] = ()


def read_imported(folder: StudyFolder) -> tuple[Run, ...]:
    """Reads the study's imported runs. A folder with none gives an empty tuple."""
    return _Imported.read(folder.imported).runs


def add_imported(folder: StudyFolder, runs: Sequence[Run]) -> int:
    """Stores the runs and returns how many were new.

    Importing a file again adds nothing. If a row is now read better, by a later tune or with
    `--column`, that reading takes the place of the earlier one.
    """
    folder.refuse_if_taken()
    with folder.locked():
        stored = list(read_imported(folder))
        before = len(stored)
        unmatched = Counter(run.model_copy(update={"source": "imported"}) for run in runs)
        places: defaultdict[float | None, list[int]] = defaultdict(list)  # of the others, by speed
        for place, run in enumerate(stored):
            if unmatched[run]:
                unmatched[run] -= 1
            else:
                places[run.step_s or run.samples_per_s].append(place)
        for run in unmatched.elements():
            speeds = (run.step_s, run.samples_per_s) if run.has_run else (None,)
            alike = ((places[speed], place) for speed in speeds for place in places[speed])
            for among, place in alike:
                if _is_read_again(stored[place], run):
                    stored[place] = run
                    among.remove(place)
                    break
            else:
                stored.append(run)
        _Imported(runs=tuple(stored)).write(folder.imported, is_terse=True)
    return len(stored) - before


def _is_read_again(old: Run, new: Run) -> bool:
    """True if `new` has every figure and setting of `old`, and more only where text hid them."""
    stated = ((name, value) for name, value in old if value not in (None, ""))
    if any(getattr(new, name) != value for name, value in stated if name not in (*_NAMES, "note")):
        return False
    if old.model_copy(update={"note": new.note}) == new:
        return True
    if not old.has_run and old.case != new.case:  # a failure has no figure to be known by
        return False
    words = ([set(re.findall(r"\w+", getattr(run, n))) for run in (old, new)] for n in _NAMES)
    has_text = old.note != new.note or old.case or old.build != new.build
    return bool(has_text) and all(a <= b or b <= a for a, b in words)
