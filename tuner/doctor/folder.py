"""Whether a folder can hold a study, and whether the one in it opens."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tuner.doctor.finding import Finding
from tuner.errors import TuneError
from tuner.store.folder import StudyFolder
from tuner.store.study import read_trials

_LEAST_FREE_MIB = 200


def check_folder(folder: StudyFolder) -> Iterator[Finding]:
    nearest = next(path for path in (folder.path, *folder.path.absolute().parents) if path.exists())
    fix = "Give a --study on a file system that you can write and that has locks."
    try:
        scratch = tempfile.TemporaryDirectory(prefix=".tune-", dir=nearest)
        with scratch, StudyFolder(Path(scratch.name)).locked():
            free_mib = shutil.disk_usage(nearest).free / 2**20
    except (OSError, TuneError) as error:
        yield Finding("study", "error", f"{nearest} cannot hold a study: {error}", fix)
        return
    detail = f"{nearest} can be written and locked, and has {free_mib:,.0f} MiB free"
    if free_mib < _LEAST_FREE_MIB:
        yield Finding("study", "warning", detail, "Free some room, or give another --study.")
    else:
        yield Finding("study", "ok", detail)
    if folder.holds_a_study():
        try:
            name, trials = folder.read_job().spec.name, read_trials(folder)
            yield Finding("study", "ok", f"{folder.path} opens: {name}, {len(trials)} trials")
        except TuneError as error:
            yield Finding(
                "study", "error", str(error), "Restore that file, or use another --study."
            )
