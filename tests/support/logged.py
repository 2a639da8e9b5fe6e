"""Whole studies of a trainer whose log lines are given.

They go through the real log reader, stopwatch, rule and loop. Only the ranks are missing.
"""

import json
from functools import cache

from tests.support.jobs import make_job
from tests.support.searches import run_search
from tuner.adapters.specs import load_spec
from tuner.dispatch.trial.observer import Observer
from tuner.dispatch.trial.stopwatch import Stopwatch
from tuner.logs.own import OwnLog
from tuner.records import Outcome, Result
from tuner.spec.schema import Spec

SIZES = (1, 2, 4, 8, 16, 32)  # each layout is known by its micro-batch size; 1 is the baseline


@cache
def _template():
    return load_spec(None, ["t.py", "{mbs}"], 1, 32).model_dump()


def template_job(sizes=SIZES, **changes):
    content = _template() | {"knobs": {"mbs": list(sizes)}, "baseline": {"mbs": 1}} | changes
    return make_job(Spec.model_validate(content), 1, sampler="grid")


def timed(job, trial, terms, lines, launch_s=0):
    """The result of a trial that starts in `launch_s` and then logs these lines, or step times."""
    stopwatch = Stopwatch(trial.layout, job, terms)
    observer, reader, wall_s = Observer(stopwatch, lambda _: None), OwnLog(), launch_s
    for number, given in enumerate(lines):
        line = given if isinstance(given, dict) else {"step_s": given}
        for reading in reader.read(f"[tune] {json.dumps(line)}"):
            observer.take(0, reading)
        wall_s += line["step_s"]
        if number == 0:
            stopwatch.launch_s = wall_s
        if failure := observer.failure:
            return Result(failure.outcome, cause=failure.cause, steps=stopwatch.records)
        if stopwatch.has_enough:
            break
    return Result(Outcome.OK, stopwatch.measurement, wall_s=wall_s, steps=stopwatch.records)


def study_of(job, lines_of, study=None, launch_s=0):
    """The ranking at a study's end. `lines_of(trial)` gives a trial's lines, or its result."""

    def script(trial, terms):
        lines = lines_of(trial)
        return lines if isinstance(lines, Result) else timed(job, trial, terms, lines, launch_s)

    return run_search(job, script, study, with_terms=True)[0]
