"""Trials in Optuna's journal, made safe against `kill -9` and a full disk."""

import errno
import os
from dataclasses import replace
from typing import Any, cast

import optuna
from optuna.samplers import BaseSampler
from optuna.storages import BaseStorage, InMemoryStorage, JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState
from pydantic import TypeAdapter

from tuner.knobs.layout import Layout
from tuner.records import INTERRUPTED, Ending, Phase, Result, Trial
from tuner.space.coding import Coding
from tuner.store.files import naming_damage
from tuner.store.folder import StudyFolder
from tuner.store.ledger import read_ledger
from tuner.store.migration import migrated_ending, migrated_result

STUDY_NAME = "tune"
_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}
_LAYOUT, _RESULT = TypeAdapter(Layout), TypeAdapter(Result)
_ENDING: TypeAdapter[Ending | None] = TypeAdapter(Ending | None)

optuna.logging.set_verbosity(optuna.logging.WARNING)


class _NoLock:
    """Replaces Optuna's lock file, which a killed process leaves behind. A study has one writer."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


class _SelfRepairingBackend(JournalFileBackend):
    """A journal file that survives a torn last line, and a full disk while it has a reserve.

    The reserve is a file that only holds disk space, and is deleted to make room.
    """

    def __init__(self, folder: StudyFolder) -> None:
        self._folder, self._path = folder, folder.journal.absolute()
        super().__init__(str(self._path), lock_obj=cast(Any, _NoLock()))

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        """Appends after the last whole line. On a full disk it deletes the reserve and retries."""
        whole = self._cut_torn_line()
        try:
            super().append_logs(logs)
        except OSError as error:
            error.filename = str(self._folder.journal)
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._folder.reserve.exists():
                raise
            self._folder.reserve.unlink()
            os.truncate(self._path, whole)
            self.append_logs(logs)

    def _cut_torn_line(self) -> int:
        """Removes an unfinished last line, and returns the journal's size in bytes.

        A record appended to a torn line would be lost, and the next would break the study.
        """
        with self._path.open("rb+") as file:
            if size := file.seek(0, os.SEEK_END):
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":
                    file.seek(0)
                    size = file.truncate(file.read().rfind(b"\n") + 1)
        return size


def read_study(folder: StudyFolder) -> tuple[list[Trial], Ending | None]:
    """Reads a study's trials and ending without taking its lock, which the caller must not hold.

    If no tune is running the study, unfinished trials are returned as interrupted.
    """
    is_live = folder.is_locked() or read_ledger(folder).is_kept_elsewhere
    trials, ending = (study.trials(), study.ending) if (study := _load(folder)) else ([], None)
    return [t if t.result or is_live else replace(t, result=INTERRUPTED) for t in trials], ending


def read_trials(folder: StudyFolder) -> list[Trial]:
    """The trials that `read_study` gives."""
    return read_study(folder)[0]


class Study:
    """The trials of one study, kept in an Optuna storage."""

    def __init__(self, storage: BaseStorage) -> None:
        self._storage = storage
        self._study = optuna.load_study(study_name=STUDY_NAME, storage=storage)
        self._ended: dict[int, Trial] = {}  # these never change, so each is read once
        # Why the study stopped and who had won; None while it runs, and after an interruption.
        self.ending = _ENDING.validate_python(self._study.user_attrs.get("ending"))

    @classmethod
    def open(cls, folder: StudyFolder) -> "Study":
        """Opens or creates the study, and settles the trials that a crash left open.

        The caller must hold the folder's lock.
        """
        study = _load(folder) or cls._create(JournalStorage(_SelfRepairingBackend(folder)))
        for frozen in study._study.get_trials(deepcopy=False, states=(TrialState.RUNNING,)):
            trial = _trial_of(frozen)
            study.finish(frozen.number, (trial and trial.result) or INTERRUPTED)
        if study.ending:  # a migrated one is stored before its sources can change
            study.end(study.ending)
        return study

    @classmethod
    def in_memory(cls) -> "Study":
        """Creates an empty study that is never written to disk."""
        return cls._create(InMemoryStorage())

    @classmethod
    def _create(cls, storage: BaseStorage) -> "Study":
        optuna.create_study(storage=storage, study_name=STUDY_NAME, direction="maximize")
        return cls(storage)

    def trials(self) -> list[Trial]:
        """All trials in order of their start, running ones included."""
        frozen = self._study.get_trials(deepcopy=False)
        trials = [t for each in frozen if (t := self._ended.get(each.number) or _trial_of(each))]
        self._ended = {trial.number: trial for trial in trials if trial.result}
        return trials

    def end(self, ending: Ending | None) -> None:
        """Records why the study stopped, or with None that it goes on."""
        stored = _ENDING.dump_python(ending, mode="json")
        if self._study.user_attrs.get("ending", ...) != stored:
            self._study.set_user_attr("ending", stored)
        self.ending = ending

    def begin(self, sampler: BaseSampler, coding: Coding, phase: Phase) -> Trial:
        """Has the sampler choose a layout, and records a running trial of it.

        `coding` converts between layouts and Optuna's parameters.
        """
        self.end(None)
        self._study.sampler = sampler
        asked = self._study.ask(coding.distributions)
        trial = Trial(asked.number, coding.decode(asked.params), None, phase)
        asked.set_user_attr("phase", phase)
        asked.set_user_attr("layout", _LAYOUT.dump_python(trial.layout, mode="json"))
        return trial

    def finish(self, number: int, result: Result) -> None:
        """Records a trial's result and its state. A finished trial is left as it is."""
        # The result goes first, in one record: a crash before the state is told loses nothing.
        frozen = self._study.get_trials(deepcopy=False)[number]
        if frozen.state.is_finished():  # a signal came between this call and its caller's note
            return
        attribute = _RESULT.dump_python(result, mode="json")
        study_id = self._storage.get_study_id_from_name(STUDY_NAME)
        trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, number)
        self._storage.set_trial_user_attr(trial_id, "result", attribute)
        value = result.measurement.sustained_per_s if result.measurement else None
        self._study.tell(number, value, state=_STATES[result.outcome.policy.state])


def _load(folder: StudyFolder) -> Study | None:
    """Loads the folder's study, or returns None if it has none. Raises if it is damaged."""
    if not folder.journal.exists():
        return None
    with naming_damage(folder.journal, "Restore a copy, or start again with another --study."):
        storage = JournalStorage(_SelfRepairingBackend(folder))
        if not storage.get_all_studies():
            return None
        study = Study(storage)
        trials = study.trials()
        if "ending" not in study._study.user_attrs and trials:
            study.ending = migrated_ending(trials, folder.script, folder.read_job().spec)
    return study


def _trial_of(frozen: FrozenTrial) -> Trial | None:
    """Converts Optuna's trial to ours, or to None if it was cut off before it had a layout."""
    attributes = frozen.user_attrs
    if "layout" not in attributes:
        return None
    result = migrated_result(attributes["result"]) if "result" in attributes else None
    layout = _LAYOUT.validate_python(attributes["layout"])
    return Trial(frozen.number, layout, result, attributes["phase"])
