"""The real loop, with results from a function."""

from tuner.dispatch.base import InTurn
from tuner.job_search import search_of
from tuner.store.study import Study


class Scripted(InTurn):
    def __init__(self, script):
        self._script = script

    def run(self, trial):
        return self._script(trial)


def run_search(job, script, study=None, emit=lambda event: None):
    study = study or Study.in_memory()
    search = search_of(job, study, emit)
    ending = search.run(Scripted(script), emit)
    return search.standings_of(study.trials()), ending
