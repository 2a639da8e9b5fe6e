"""Turns what earlier releases stored into today's types. No other module knows of them.

Release 060790d stored no launcher, notices, switches or invocation. Neither it nor 684a1b6
stored a trial's start or a study's ending. All wrote format 1, so each step here goes by what is
missing, and leaves today's records as they are.
"""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from tuner.command.hiding import split_secrets
from tuner.command.launchers.accelerate import VARIABLE_PREFIXES
from tuner.records import Ending, Outcome, Result, Trial, standard_error
from tuner.spec.job import Job
from tuner.spec.schema import WITHOUT_PROBE, Launcher, Spec

Stored = dict[str, Any]

_RESULT = TypeAdapter(Result)
_BARE = Launcher(name="bare", env={"OMP_NUM_THREADS": "1"})  # how 060790d started every rank
_BARE_NOTICE = (
    "This study began in an earlier tune, so it searches no switches, and its ranks keep one "
    "thread and get nothing of your launcher's own, such as --local_rank or its GPUs. "
    "A new --study changes that"
)
_NAMED_TRIAL = re.compile(r"^# Study: .*, trial (\d+)$", re.MULTILINE)
_RUNS = re.compile(r"^# Measured: .*, over \d+ runs$", re.MULTILINE)


def migrated_job(stored: Stored) -> Job:
    """The job of a `study.json`. Secrets in it move to the variables that are not yet set."""
    match stored:
        case {"spec": {"trainer": dict(trainer)}} if trainer.get("launcher") is None:
            spec = stored["spec"] | {"trainer": _with_a_bare_launcher(trainer)}
            # 684a1b6 noted the shell when it resumed such a study, but kept it out of its launches.
            stored = stored | {"spec": spec, "hardware": stored["hardware"] | {"shell": {}}}
    match stored:
        case {"hardware": {"has_hook": has_probe, **rest}}:  # 684a1b6's name
            stored = stored | {"hardware": rest | {"has_probe": has_probe}}
    job = Job.model_validate(stored)
    named = {*job.spec.secrets, *job.spec.env}
    spec, secrets = split_secrets(job.spec, {k: v for k, v in os.environ.items() if k in named})
    for name, value in secrets.items():
        os.environ.setdefault(name, value)
    return job.model_copy(update={"spec": spec})


def _with_a_bare_launcher(trainer: Stored) -> Stored:
    """A `trainer` section of 060790d, with the settings that give the launch that it had."""
    added = (WITHOUT_PROBE,) if trainer.get("kind") == "hf-trainer" else ()
    return trainer | {
        "launcher": _BARE,
        "features": (*trainer.get("features", ()), *added),
        "notices": (_BARE_NOTICE,),
        "offered": {},
    }


def keep_a_bare_launcher(spec: Stored, stored: Spec) -> None:
    """Takes out of a new spec's content what 060790d did not read from the command's launcher."""
    if stored.command.launcher == _BARE:
        spec["trainer"]["launcher"] = _BARE
        for name in spec["env"].keys() - stored.env.keys():
            if name.startswith(VARIABLE_PREFIXES):
                del spec["env"][name]


def migrated_result(stored: Stored) -> Result:
    """The result of a trial in the journal."""
    match stored:
        case {"measurement": dict(figures)}:
            stored = stored | {"measurement": figures | _missing_figures(figures, stored)}
    result = _RESULT.validate_python(stored)
    # 060790d did not try a layout again after an unexplained failure.
    if "invocation" not in stored and result.retry == "if new":
        result = replace(result, is_settled=True)
    return result


def _missing_figures(figures: Stored, result: Stored) -> Stored:
    """The error and the start of a measurement that lacks them, from its steps and wall time."""
    found, timed_s = {}, figures["steps_s"]
    if figures.get("mean_error") is None:
        found["mean_error"] = math.hypot(standard_error(timed_s), figures.get("slope_error", 0))
    if figures.get("start_s") is None:
        applied_s = [step["step_s"] for step in result.get("steps", ()) if step["is_applied"]]
        found["start_s"] = max(0, (result.get("wall_s") or 0) - sum(applied_s or timed_s))
    return found


def migrated_ending(trials: Sequence[Trial], script: Path, spec: Spec) -> Ending | None:
    """The ending of a study that stored none, or None if it was not over. It must have a trial.

    Both releases wrote their verdict only into the header of the launch script. If that is gone,
    a study whose last trial was in the final is over, and its winner is left to today's rule.
    """
    last = trials[-1].result
    if last is None or last.outcome is Outcome.INTERRUPTED:
        return None
    try:
        text = script.read_text(errors="replace")
    except FileNotFoundError:
        text = ""
    ending, named = Ending("the final is over"), _NAMED_TRIAL.search(text)
    # 060790d wrote no such warning, but counted the runs of a confirmed winner that had several.
    counts_runs = last.invocation is None and (spec.final.rounds or 1) > 1
    if "\n# NOT CONFIRMED" in text or (named and counts_runs and not _RUNS.search(text)):
        return None
    in_the_final = {str(t.number) for t in trials if t.phase == "confirm" and t.measurement}
    if named and named[1] in in_the_final:
        return replace(ending, winner=int(named[1]), criteria=spec.criteria)
    return ending if trials[-1].phase == "confirm" else None
