"""The real loop, with results from a function."""

from tuner.job_search import search_of
from tuner.store.study import Study


class Scripted:
    def __init__(self, script):
        self._script = script

    def run(self, trial, to_beat, on_step):
        return self._script(trial)


def run_search(job, script, study=None, emit=lambda event: None):
    study = study or Study.in_memory()
    search = search_of(job, study, emit)
    ending = search.run(Scripted(script), emit)
    return search.standings_of(study.trials()), ending
