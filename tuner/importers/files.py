"""Runs from whatever a user has: tables, logs, folders of them, and studies."""

import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter, ValidationError

from tuner.errors import InputError
from tuner.importers.checking import ImportedRun, Skipped
from tuner.importers.headings import Glossary
from tuner.importers.logged_run import LoggedRun, read_run
from tuner.importers.pasted import read_pasted
from tuner.logs.formats.known import FORMATS
from tuner.logs.lines import lines_of
from tuner.records import standard_error
from tuner.spec.document import read_text
from tuner.spec.schema import Command
from tuner.spec.validation import problem_with
from tuner.store.folder import StudyFolder
from tuner.store.imported import read_imported
from tuner.tables.rows import Run, UnreadableError, validated

MAX_TABLE_MIB = 16
_LONGEST_PASTE = 2**16
_STEP_TIME = Command.model_fields["step_time"].rebuild_annotation()  # as a spec checks it
_NOTHING = (
    "has no step time, no failure and no table. A log must reach its first steps. If it is not "
    f"from one of {', '.join(FORMATS)}, say where its step times are, as in "
    r"--step-time 'took ([\d.]+) s'. If it is a table, say what its headings mean, as in "
    "--column 'Micro Bsz=mbs'"
)


@dataclass(frozen=True)
class Hints:
    """What the user says about files that tune cannot read unaided."""

    step_time: str | None = None  # a pattern for the log's step times
    glossary: Glossary = field(default_factory=Glossary)  # the meanings of a table's headings

    @classmethod
    def parse(cls, step_time: str | None, columns: Iterable[str]) -> Self:
        """Reads `--step-time` and each `--column`, or raises `InputError`."""
        try:
            TypeAdapter(_STEP_TIME).validate_python(step_time)
        except ValidationError as error:
            raise InputError(f"--step-time: {problem_with(error.errors()[0])}") from None
        return cls(step_time, Glossary.parse(columns))


NO_HINTS = Hints()


def read_runs(path: Path, hints: Hints = NO_HINTS) -> list[ImportedRun | Skipped]:
    """Reads a file, a folder, a study or stdin (`-`). Raises if `path` as a whole is unusable."""
    if str(path) == "-":
        with tempfile.NamedTemporaryFile() as copy:
            shutil.copyfileobj(sys.stdin.buffer, copy)
            copy.flush()
            read = _read_file(Path(copy.name), "the input", hints)
            return [replace(each, file="-") for each in read]
    if not path.is_dir():
        return _read_file(path, str(path), hints)
    if found := list(_read_folder(path, hints)):
        return found
    raise InputError(f"{path} is an empty folder. Name one with logs or tables, or a study.")


def runs_of_study(folder: StudyFolder) -> list[Run]:
    """Returns a study's trials as runs, followed by its imported runs."""
    # These load Optuna and SciPy's optimisers, which a command on tables or logs need not wait for.
    from tuner.results.formats import to_runs
    from tuner.results.ranking import read_ranking

    trials = [] if folder.has_only_imports() else to_runs(read_ranking(folder))
    return [*trials, *read_imported(folder)]


def _read_folder(path: Path, hints: Hints) -> Iterator[ImportedRun | Skipped]:
    """Reads a study, or else all files under a folder but the hidden ones."""
    study = StudyFolder(path)
    if study.holds_a_study() or study.imported.exists():
        yield from (ImportedRun(run, str(path)) for run in runs_of_study(study))
        return
    for entry in sorted(each for each in path.iterdir() if not each.name.startswith(".")):
        if entry.is_dir() and not entry.is_symlink():
            yield from _read_folder(entry, hints)
        elif entry.is_file():
            try:
                yield from _read_file(entry, "it", hints)
            except (InputError, OSError) as error:
                yield Skipped(str(entry), None, str(error).partition(". ")[0])


def _read_file(path: Path, name: str, hints: Hints) -> list[ImportedRun | Skipped]:
    """Reads a file as a table and as a log, as a pasted bug report may hold both.

    An error message calls the file `name`.
    """
    logged, refusal, rows = read_run(lines_of(path), hints.step_time), None, []
    is_a_long_log = logged.steps_s and path.stat().st_size > _LONGEST_PASTE
    if path.suffix != ".gz" and path.is_file() and not is_a_long_log:
        try:
            rows = read_pasted(read_text(path, MAX_TABLE_MIB, "table"), str(path), hints.glossary)
        except InputError as error:  # a log may be of any size, and hold any bytes
            refusal = error
    from_log = [_run_of_log(logged, path)] if logged.steps_s else []
    if any(isinstance(row, ImportedRun) for row in rows):
        return [*rows, *from_log]
    if logged.failure and not from_log and path.suffix.lower() not in (".csv", ".tsv", ".md"):
        return [_run_of_log(logged, path)]
    if from_log or rows:
        return from_log or rows
    if hints.step_time is not None:
        raise InputError(
            f"--step-time: '{hints.step_time}' finds no time in {name}. It is tried on each line, "
            "and its group must hold only a number above 0."
        )
    raise refusal or InputError(f"{name} {_NOTHING}.")


def _run_of_log(log: LoggedRun, path: Path) -> ImportedRun | Skipped:
    """Converts a log to a run, or to `Skipped` if one of its values is invalid.

    A run that timed steps and then lost its node or job still has the status `ok`.
    """
    outcome, gbs = log.failure and log.failure.pattern.outcome, log.facts.get("gbs")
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
        run = validated(Run, {name: v for name, v in stated.items() if v is not None})
    except UnreadableError as error:
        return Skipped(str(path), None, f"its {error}")
    return ImportedRun(run, str(path), steps_s=tuple(log.steps_s))
