"""A script's first launch: the user's own. It shows the job, and is the baseline's trial."""

import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from tuner.adapters.registry import problem_of_job, trainer_of
from tuner.adapters.script.trainer import REFUSALS
from tuner.command.line import split_command
from tuner.dispatch.base import Dispatcher, OnStep
from tuner.dispatch.gang import Gang
from tuner.dispatch.trial.fingerprint import Ranks
from tuner.dispatch.trial.runner import TrialRunner
from tuner.errors import InputError, Passing
from tuner.measure.rule import Price, Rule, Terms
from tuner.records import Phase, Result, Trial
from tuner.space.enumeration import baseline_of
from tuner.spec.job import Job, Request
from tuner.store.folder import StudyFolder

Reread = Callable[[Mapping[str, Any]], Request]  # the request, given what a watch has shown
WATCHING = Passing("Watching your own command, to find its steps, its batch and its knobs")
_LAST_LINES = 12


@dataclass(frozen=True)
class Watch:
    """What a script's first launch has shown."""

    facts: Mapping[str, Any]
    result: Result
    logs: Mapping[str, bytes]  # by file name


def watch(job: Job, most_s: float, gang: Gang) -> Watch:
    """Runs the user's own command as a trial. Raises `InputError` if it shows no steps."""
    spec, layout, ranks = job.spec, baseline_of(problem_of_job(job)), Ranks()
    assert layout is not None
    rule = Rule(price=Price(min_gain=spec.budget.min_gain), limits=spec.trial)
    with tempfile.TemporaryDirectory(prefix="tune-") as scratch:
        folder = StudyFolder(Path(scratch))
        runner = TrialRunner(gang, trainer_of(spec), job, folder)
        terms = Terms(rule, "confirm", most_s)
        result = runner.run(Trial(0, layout, None), terms, lambda _: None, ranks)
        logs = {path.name: path.read_bytes() for path in folder.trial(0).iterdir()}
    facts = ranks.watched
    if result.measurement is None or "refusal" in facts:
        refuse_unseen(job, facts, str(result.cause), logs.get(result.log or "", b""))
    trained = dict(result.fingerprint.sums if result.fingerprint else ()).get("trained", 0)
    return Watch({**facts, "trained": round(trained)}, result, logs)


def refuse_unseen(job: Job, facts: Mapping[str, Any], cause: str, log: bytes) -> NoReturn:
    """Says why the user's own command has shown no steps."""
    program = split_command(job.spec.command.command)[0][-1]
    if why := facts.get("refusal") or ("status 0" in cause and not facts and "optimizer"):
        raise InputError(f"{program} {REFUSALS[why]}.")
    last = log.decode(errors="replace").splitlines()[-_LAST_LINES:]
    what = f"{program} failed in its first launch, which is your own command: {cause}"
    raise InputError("\n  ".join([what, *(line[:200] for line in last)]))


class AfterAWatch:
    """Passes trials on to `dispatcher`, but for the baseline's first, which the watch has run."""

    def __init__(self, dispatcher: Dispatcher, seen: Watch, job: Job, folder: StudyFolder) -> None:
        self._dispatcher, self._folder = dispatcher, folder
        own, command = baseline_of(problem_of_job(job)), job.spec.command
        # It counted each rank's samples as its own, and ran the command's layout and batch.
        is_it = own and own.mp == 1 and job.spec.baseline == command.present
        self._due = {own: seen} if own and is_it and own.gbs == command.sizes["gbs"] else {}

    def has_room(self, phase: Phase, wanted: int) -> bool:
        """Returns whether a trial can start now."""
        return self._dispatcher.has_room(phase, wanted)

    def interrupt(self) -> None:
        """Makes every running trial end soon."""
        self._dispatcher.interrupt()

    def start(self, trial: Trial, terms: Terms, on_step: OnStep) -> Future[Result]:
        """Starts a trial, or returns the watch's result for it."""
        if (seen := self._due.pop(trial.layout, None)) is None:
            return self._dispatcher.start(trial, terms, on_step)
        for name, text in seen.logs.items():
            (self._folder.trial(trial.number) / name).write_bytes(text)
        assert seen.result.measurement is not None
        timed = replace(seen.result.measurement, tokens_per_step=trial.layout.gbs)
        ended = Future[Result]()
        ended.set_result(replace(seen.result, measurement=timed))
        return ended
