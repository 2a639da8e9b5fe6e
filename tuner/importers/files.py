"""Runs from whatever a user has: tables, logs, folders of them, and studies."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from tuner.errors import InputError
from tuner.importers.checking import ImportedRun, Skipped
from tuner.importers.logged_run import LoggedRun, read_run
from tuner.importers.pasted import read_pasted
from tuner.logs.formats import FORMATS
from tuner.logs.lines import lines_of
from tuner.records import standard_error
from tuner.results.formats import to_runs
from tuner.results.ranking import Ranking
from tuner.spec.document import read_text
from tuner.store.folder import StudyFolder
from tuner.store.imported import read_imported
from tuner.store.study import read_trials
from tuner.tables.rows import Run

MAX_TABLE_MIB = 16
_LONGEST_PASTE = 2**16
_NOTHING = (
    "has no step time, no failure and no table. Give a table whose header names a case or a layout "
    "and a time or a throughput; or a log that reaches its first steps, from one of: "
    + ", ".join(FORMATS)
)


def read_runs(path: Path) -> list[ImportedRun | Skipped]:
    """It raises where the whole of `path` is of no use."""
    if str(path) == "-":
        with tempfile.NamedTemporaryFile() as copy:
            shutil.copyfileobj(sys.stdin.buffer, copy)
            copy.flush()
            return [replace(each, file="-") for each in _file(Path(copy.name), "the input")]
    if not path.is_dir():
        return _file(path, str(path))
    if found := list(_folder(path)):
        return found
    raise InputError(f"{path} is an empty folder. Name one with logs or tables, or a study.")


def read_ranking(folder: StudyFolder) -> Ranking:
    """Opens a stored study and ranks its trials."""
    return Ranking(folder.read_job(), tuple(read_trials(folder)))


def runs_of_study(folder: StudyFolder) -> list[Run]:
    """Its trials, and then what was imported."""
    imported = read_imported(folder)
    if imported and not folder.holds_a_study():
        return list(imported)
    return [*to_runs(read_ranking(folder)), *imported]


def _folder(path: Path) -> Iterator[ImportedRun | Skipped]:
    study = StudyFolder(path)
    if study.holds_a_study() or study.imported.exists():
        yield from (ImportedRun(run, str(path)) for run in runs_of_study(study))
        return
    for entry in sorted(each for each in path.iterdir() if not each.name.startswith(".")):
        if entry.is_dir() and not entry.is_symlink():
            yield from _folder(entry)
        elif entry.is_file():
            try:
                yield from _file(entry, "it")
            except (InputError, OSError) as error:
                yield Skipped(str(entry), None, str(error).partition(". ")[0])


def _file(path: Path, name: str) -> list[ImportedRun | Skipped]:
    """A pasted issue may hold both a table and a log."""
    logged, refusal, rows = read_run(lines_of(path)), None, []
    is_a_long_log = logged.steps_s and path.stat().st_size > _LONGEST_PASTE
    if path.suffix != ".gz" and path.is_file() and not is_a_long_log:
        try:
            rows = read_pasted(read_text(path, MAX_TABLE_MIB, "table"), str(path))
        except InputError as error:  # a log may be of any size, and hold any bytes
            refusal = error
    own = [_logged(logged, path)] if logged.steps_s else []
    if any(isinstance(row, ImportedRun) for row in rows):
        return [*rows, *own]
    if logged.failure and not own and path.suffix.lower() not in (".csv", ".tsv", ".md"):
        return [_logged(logged, path)]
    if own or rows:
        return own or rows
    raise refusal or InputError(f"{name} {_NOTHING}.")


def _logged(log: LoggedRun, path: Path) -> ImportedRun | Skipped:
    """A run that timed steps and then lost its node or its allocation was a good one."""
    outcome, gbs = log.failure and log.failure.sign.outcome, log.facts.get("gbs")
    status = "oom" if outcome == "oom_device" else "failed"
    if log.step_s and outcome in (None, "infra"):
        status = "ok"
    stated = {
        "framework": log.framework,
        **log.facts,
        "status": status,
        "step_s": log.step_s,
        "source": "extrapolated" if log.is_extrapolated else None,
        "step_error": standard_error(log.steady_s) if len(log.steady_s) > 1 else None,
        "samples_per_s": int(gbs) / log.step_s if gbs and log.step_s else None,
        "mem_alloc_mib": log.peak.alloc_mib,
        "mem_reserved_mib": log.peak.reserved_mib,
        "note": log.failure and log.failure.line,
    }
    try:
        run = Run.model_validate({name: v for name, v in stated.items() if v is not None})
    except ValidationError as error:
        first = error.errors()[0]
        return Skipped(str(path), None, f"its {first['loc'][0]} cannot be {first['input']}")
    return ImportedRun(run, str(path), steps_s=tuple(log.steps_s))
