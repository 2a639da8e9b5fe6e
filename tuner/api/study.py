"""`tuner.run` and `tuner.load`, and the study that they return."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from tuner.api import outputs
from tuner.api.driver import apart
from tuner.api.loading import keeping_variables
from tuner.api.options import ExportOptions, ReportOptions, ResumeOptions, RunOptions, shown_by
from tuner.errors import Notify, TuneError
from tuner.spec.units import counted
from tuner.store.folder import StudyFolder

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Trial:
    """One launch. Its fields are those of a trial in the JSON, which has more."""

    number: int
    layout: dict[str, Any]
    outcome: str | None  # None while it runs
    phase: str
    source: str
    step_s: float | None  # the median
    sustained_s: float | None  # the mean with recurring stalls, which ranks layouts
    samples_per_s: float | None
    tokens_per_s: float | None
    unit: str | None  # "samples" where tune does not know the tokens, and counts those instead
    mem_reserved_mib: float | None
    cause: str | None
    log: str | None

    @classmethod
    def _of(cls, described: dict[str, Any]) -> "Trial":
        values: list[Any] = [described.get(field.name) for field in fields(cls)]
        return cls(*values)


class Study:
    """A study's folder, as it was when this was made. `load` reads it again."""

    def __init__(self, folder: PathLike) -> None:
        self._json = outputs.status_json(StudyFolder(Path(folder)))
        self.folder = Path(folder).absolute()
        status = self.as_dict()
        self.trials = [Trial._of(each) for each in status["trials"]]
        self.best: Trial | None = status["best"] and Trial._of(status["best"])
        speedup = status["final"] and status["final"]["speedup"]
        self.speedup: float | None = speedup and speedup["value"]  # over the baseline

    def __repr__(self) -> str:
        best = self.best and f"trial {self.best.number}"
        return f"<Study {self.folder}: {counted(len(self.trials), 'trial')}, best {best}>"

    def as_dict(self) -> dict[str, Any]:
        """What `tune status --json` prints."""
        return dict(json.loads(self._json))

    def export(
        self,
        output: PathLike | None = None,
        *,
        launcher: str = "torchrun",
        trial: int | None = None,
        command: str | Sequence[object] | None = None,
    ) -> str:
        """Returns the launch script as `tune export` makes it, and writes it to any `output`."""
        output = output or None
        options = ExportOptions(output=output, launcher=launcher, trial=trial, command=command)
        with keeping_variables():
            return outputs.export(self.folder, options, shown_by(None))

    def report(self, output: PathLike | None = None, *, tokens: float | str | None = None) -> Path:
        """Writes the page as `tune report` does, and returns its path."""
        options = ReportOptions(output=output or None, tokens=tokens)
        return outputs.report(self.folder, options, shown_by(None))

    def resume(self, *, progress: Notify | bool | None = None, **options: Any) -> "Study":
        """Continues the search as `tune resume` does, whose options it takes as keywords."""
        return _searched(ResumeOptions(**options), self.folder, progress)


class NoWinnerError(TuneError):
    """A search ended with no layout to export. `study` has its trials."""

    def __init__(self, message: str, study: Study | None = None) -> None:
        super().__init__(message)
        self.study = study


def run(
    spec: PathLike | None = None,
    *,
    command: str | Sequence[object] | None = None,
    gpus: int,
    gbs: int | None = None,
    device: str = "cuda",
    study: PathLike | None = None,
    progress: Notify | bool | None = None,
    **options: Any,
) -> Study:
    """Searches as `tune run` does, whose other options it takes as keywords.

    `progress`, such as `print`, is called with each line that the command would show.
    """
    options |= {"gpus": gpus, "gbs": gbs, "device": device, "study": study}
    return _searched(RunOptions(spec=spec, command=command, **options), None, progress)


def load(folder: PathLike) -> Study:
    """Opens a study, also while it runs."""
    return Study(folder)


def _searched(options: ResumeOptions, folder: Path | None, progress: Notify | bool | None) -> Study:
    folder, failure = apart(options, folder, shown_by(progress))
    if failure:
        raise NoWinnerError(failure, Study(folder))
    return Study(folder)
