"""One real trial: a layout becomes a launch on the gang, and its output becomes a result."""

import threading
import time
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Self

from tuner.adapters.base import Trainer
from tuner.adapters.registry import problem_of_job
from tuner.command.launch import Launch
from tuner.dispatch.base import Failure, OnStep
from tuner.dispatch.gang import Gang
from tuner.dispatch.trial.fingerprint import Ranks
from tuner.dispatch.trial.observer import Observer
from tuner.dispatch.trial.stopwatch import Stopwatch
from tuner.dispatch.trial.supervise import Supervisor
from tuner.dispatch.trial.trial_logs import TrialLogs, log_name
from tuner.measure.rule import Terms
from tuner.profiling.findings import of_a_launch
from tuner.records import Checks, Fingerprint, Outcome, Result, Trial
from tuner.space.enumeration import baseline_of
from tuner.spec.job import Job
from tuner.store.folder import StudyFolder

_MAY_BE_OUR_FLAGS = (Outcome.INVALID_CONFIG, Outcome.USER_ERROR, Outcome.UNKNOWN)
_ROUNDING = {"bf16": 2**-8, "fp16": 2**-11}
_TRACING_STEPS, _TRACING_S = 6, 15  # the longest wait for a trace is that of both
_PAUSE_TICK_S = 0.5
_PAUSE_S = 5.0  # no load delays a sleeping thread this long


@dataclass(frozen=True)
class TrialRunner:
    """Runs trials on a gang, a trial's set of devices, which must already be reserved."""

    gang: Gang
    trainer: Trainer
    job: Job
    study: StudyFolder

    def run(
        self, trial: Trial, terms: Terms, on_step: OnStep, ranks: Ranks | None = None
    ) -> Result:
        """Launches a trial, stops it once enough steps are timed, and returns its result.

        `ranks` collects the probe's reports on the job, for a caller that wants them.
        """
        spec = self.job.spec
        launch = self.trainer.launch(self.job, trial.layout, terms.purpose)
        launch = with_checks(launch, self.job, terms.checks)
        is_cold = launch.preload is None
        stopwatch = Stopwatch(trial.layout, self.job, terms, launch.micro_batches, is_cold)
        observer = Observer(stopwatch, on_step, ranks)
        folder = self.study.trial(trial.number)
        folder.mkdir(parents=True, exist_ok=True)
        logs = TrialLogs(folder)
        began, new_reader = time.monotonic(), partial(self.trainer.reader, spec)
        supervisor = Supervisor(self.gang, new_reader, spec.trial, logs, observer.take)
        with PauseWatch() as watch:
            failure = supervisor.run(launch, _Ending(self.gang, observer, stopwatch).has_come)
            paused_s = watch.paused_s
        failure = None if observer.is_closed else observer.failure or failure
        if not failure and stopwatch.is_overdue:
            cause = f"no step ended in {terms.patience_s:.0f} s, which is more than it could repay"
            failure = Failure(Outcome.HANG_TIMEOUT, cause, 0)
        if not (failure or stopwatch.timed >= spec.trial.steps or stopwatch.has_enough):
            failure = _too_few_steps(supervisor, observer, stopwatch)
        has_run_short = any(not run.trial.is_whole for run in terms.rule.runs)
        if failure is None:
            log = log_name(observer.timekeeper or 0)
            result = Result(Outcome.OK, stopwatch.measurement, log=log)
            result = replace(result, fingerprint=_fingerprint(observer, stopwatch))
            if stopwatch.wants_profile:
                result = replace(result, profile=of_a_launch(observer.ranks.having("timers")))
        elif paused_s and failure.outcome in (Outcome.INFRA, Outcome.HANG_TIMEOUT):
            cause = f"tune was paused for {paused_s:.0f} s during this trial"
            result = Result(Outcome.INTERRUPTED, cause=cause)
        elif launch.micro_batches and not has_run_short and failure.outcome in _MAY_BE_OUR_FLAGS:
            # A fork, or a checkout that could not be read, may not take the flags for short steps.
            cause = f"{failure.cause}. Short steps may be why, so trials now run whole ones"
            log = log_name(failure.rank)
            result = Result(Outcome.INTERRUPTED, cause=cause, log=log, blames_short_steps=True)
        else:
            result = self._failed(failure)
            if (case := observer.ranks.worst_case) and result.outcome.policy.state == "pruned":
                result = replace(result, cause=f"on {case}: {result.cause}", worst_case=case)
                own = baseline_of(problem_of_job(self.job))
                if own and own.effective() == trial.layout.effective():  # it runs again, without
                    result = replace(result, outcome=Outcome.INTERRUPTED, is_suspected=False)
        logs.close(cited_rank=failure.rank if failure else 0)
        hosts = tuple(node.host for node in self.gang.nodes)
        software = tuple(self.job.hardware.software.items())
        wall_s, steps = time.monotonic() - began, stopwatch.records
        return replace(result, wall_s=wall_s, hosts=hosts, software=software, steps=steps)

    def _failed(self, failure: Failure) -> Result:
        """Turns a failure into a result, and blames the node if it may be the cause.

        It also sets `gang.blamed`. Running out of memory on a GPU that something else is using
        counts as an infrastructure fault.
        """
        outcome, log = failure.outcome, log_name(failure.rank)
        is_capped = self.job.device == "cpu" and self.job.memory_mib
        if outcome is Outcome.OOM_HOST and is_capped and not failure.is_suspected:
            outcome = Outcome.OOM_DEVICE  # on CPU the cap is the device's memory
        cause, node = failure.cause, self.gang.node_of(failure.rank)
        if outcome is Outcome.OOM_DEVICE and (trouble := self.gang.trouble()):
            outcome, cause, node = Outcome.INFRA, f"out of memory, but {trouble}", trouble.node
        is_suspected = failure.is_suspected and outcome is not Outcome.INFRA
        may_be_the_node = outcome in (Outcome.INFRA, Outcome.UNKNOWN)
        self.gang.blamed = node if may_be_the_node else None
        blamed = node.host if may_be_the_node else None
        return Result(outcome, cause=cause, log=log, is_suspected=is_suspected, blamed=blamed)


class _Ending:
    """Says when a launch may end: once it is timed, and has given any trace that is wanted."""

    def __init__(self, gang: Gang, observer: Observer, stopwatch: Stopwatch) -> None:
        self._gang, self._observer, self._stopwatch = gang, observer, stopwatch
        self._ends_at = 0.0

    def has_come(self) -> bool:
        """True once the ranks may be stopped. It asks them for the trace when that is due."""
        observer, stopwatch, gpus = self._observer, self._stopwatch, self._stopwatch.job.gpus
        if observer.is_closed:
            return len(observer.ranks.having("trace")) == gpus or time.monotonic() > self._ends_at
        if observer.failure or not stopwatch.has_enough:
            return bool(observer.failure) or stopwatch.is_overdue
        assert stopwatch.measurement is not None
        needed_s = _TRACING_STEPS * stopwatch.measurement.sustained_s + _TRACING_S
        can_trace = len(observer.ranks.having("timers")) == gpus and needed_s < stopwatch.left_s
        if not (can_trace and stopwatch.wants_profile):
            return True
        observer.is_closed, self._ends_at = True, time.monotonic() + needed_s
        self._gang.trace_steps()
        return False


def with_checks(launch: Launch, job: Job, checks: Checks) -> Launch:
    """The launch with the instruments that measure its job and its steps."""
    settings = {**asdict(checks), "rounding": _ROUNDING.get(job.spec.precision, 2**-24)}
    return replace(launch, probe={"job": settings, "profile": {}, **(launch.probe or {})})


def _fingerprint(observer: Observer, stopwatch: Stopwatch) -> Fingerprint | None:
    """The fingerprint of a trial that ended well. A short step is no measure of its batch."""
    found = observer.ranks.fingerprint(stopwatch.layout, stopwatch.records)
    if found is None or stopwatch.has_short_steps:
        return found and replace(found, batch=None, gradient=(), schedule=())
    limits = stopwatch.job.spec.trial
    steps, is_perturbed = limits.warmup_steps + limits.most_steps, stopwatch.terms.checks.perturbs
    return replace(found, planned_steps=steps, is_perturbed=is_perturbed)


def _too_few_steps(supervisor: Supervisor, observer: Observer, stopwatch: Stopwatch) -> Failure:
    """Explains a trainer that exited with status 0 before enough steps were timed."""
    spec = stopwatch.job.spec
    if evidence := supervisor.classifier.root_cause:
        return supervisor.failure_from(evidence)
    if len(observer.skipped) >= spec.trial.steps:
        return Failure(Outcome.NUMERIC, observer.skips_cause, observer.timekeeper or 0)
    timed = f"{stopwatch.timed} of {spec.trial.steps} timed steps"
    cause = f"the trainer exited with status 0 after {timed}"
    if observer.repeats:
        cause += f". {observer.repeats} lines repeated a step's number, and were not counted"
    elif spec.trainer and not stopwatch.records:
        cause += ". If it trained, its step times were not read: see trainer.step_time"
    return Failure(Outcome.UNKNOWN, cause, 0)


class PauseWatch:
    """Detects that this process was suspended, from gaps between a thread's ticks."""

    def __init__(self) -> None:
        self._ticked_at, self._longest_s = time.time(), 0.0
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._tick, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    @property
    def paused_s(self) -> float:
        """The longest pause so far in seconds, or 0 if there was none."""
        longest_s = max(time.time() - self._ticked_at, self._longest_s)
        return longest_s if longest_s > _PAUSE_S else 0

    def _tick(self) -> None:
        while not self._closed.wait(_PAUSE_TICK_S):
            self._longest_s = max(self._longest_s, time.time() - self._ticked_at)
            self._ticked_at = time.time()
