"""The real loop, with results from a function."""

from concurrent.futures import Future

from tuner.dispatch.base import SerialDispatcher
from tuner.store.study import Study
from tuner.study.job_search import search_of


class Scripted(SerialDispatcher):
    def __init__(self, script):
        self._script = script

    def run(self, trial):
        return self._script(trial)


class ScriptedWithTerms(Scripted):
    """Its function gets the terms too."""

    def start(self, trial, terms, on_step):
        ended = Future()
        ended.set_result(self._script(trial, terms))
        return ended


def run_search(job, script, study=None, emit=lambda event: None, with_terms=False):
    study = study or Study.in_memory()
    search = search_of(job, study, emit)
    ending = search.run((ScriptedWithTerms if with_terms else Scripted)(script), emit)
    return search.ranking_of(study.trials()), ending
