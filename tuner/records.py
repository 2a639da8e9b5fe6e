"""What a trial did. These values are stored, so a change here needs one in `store/migration.py`."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from tuner.knobs.layout import Layout

State = Literal["complete", "pruned", "failed", "running"]
Phase = Literal["search", "confirm"]
Source = Literal["measured", "extrapolated", "imported"]

_LEAST_ERROR = 0.005  # the steps of one run agree better than two runs do
_LONE_STEP_ERROR = 0.01


class Outcome(StrEnum):
    """How a trial ended."""

    OK = "ok"
    OOM_DEVICE = "oom_device"
    OOM_HOST = "oom_host"
    INVALID_CONFIG = "invalid_config"
    HANG_TIMEOUT = "hang_timeout"
    INFRA = "infra"
    NUMERIC = "numeric"
    USER_ERROR = "user_error"
    UNKNOWN = "unknown"
    INTERRUPTED = "interrupted"

    @property
    def policy(self) -> "Policy":
        """What the search does with a trial that ended so."""
        return _POLICIES[self]


@dataclass(frozen=True)
class Policy:
    """What an outcome means for the search."""

    state: State = "failed"
    # A layout gets one more try: never, if its failure is new to the study, or always.
    retry: Literal["never", "if new", "always"] = "never"
    spends_budget: bool = True  # one that does not is run again, however often
    teaches: bool = True  # it says something about the layout, so the sampler learns from it


_POLICIES = {
    Outcome.OK: Policy("complete"),
    Outcome.OOM_DEVICE: Policy("pruned"),
    Outcome.OOM_HOST: Policy("pruned", retry="if new"),
    Outcome.INVALID_CONFIG: Policy(),
    Outcome.HANG_TIMEOUT: Policy(retry="if new"),
    Outcome.INFRA: Policy(retry="always", teaches=False),
    Outcome.NUMERIC: Policy(),
    Outcome.USER_ERROR: Policy(spends_budget=False, teaches=False),
    Outcome.UNKNOWN: Policy(retry="if new"),
    Outcome.INTERRUPTED: Policy(spends_budget=False, teaches=False),
}


def rate(per_s: float) -> str:
    """Formats a speed with four significant digits, or as a whole number from 1,000 up."""
    return f"{per_s:,.0f}" if per_s >= 999.5 else f"{per_s:.4g}"


def standard_error(times: Sequence[float]) -> float:
    """The standard error of the values' mean, as a share of it. It is never below a floor."""
    if len(times) < 2:
        return _LONE_STEP_ERROR
    return max(_LEAST_ERROR, statistics.stdev(map(math.log, times)) / math.sqrt(len(times)))


@dataclass(frozen=True)
class StepRecord:
    """One step of a trial, as its log gave it. A figure that is not finite is None."""

    step_s: float
    loss: float | None = None
    grad_norm: float | None = None
    is_applied: bool = True  # False if the optimizer skipped it
    is_timed: bool = False  # False for warm-up


@dataclass(frozen=True)
class Measurement:
    """The step times, memory peaks and loss of a trial that ran."""

    steps_s: tuple[float, ...]  # applied steps after the warm-up, at the full batch
    tokens_per_step: int
    loss: float | None = None
    mem_alloc_mib: float | None = None
    mem_reserved_mib: float | None = None
    source: Source = "measured"
    unit: Literal["tokens", "samples"] = "tokens"  # samples, for images or an unknown length
    data_wait_s: float | None = None  # of a step, where the trainer reports it
    context_mib: float | None = None  # on the device, outside the allocator
    mean_s: float | None = None  # of a timed step, with recurring stalls and without a lone one
    mean_error: float = _LONE_STEP_ERROR  # its standard error, as a share of it
    resolution_s: float = 0  # the log rounds a step's time to this
    is_steady: bool = True  # False if the steps were still getting faster when it ended
    is_memory_climbing: bool = False
    real_tokens_per_s: float | None = None  # without padding, where the probe counts them
    start_s: float = 0  # from the launch to the end of its first step
    is_whole: bool = False  # it ran whole steps, cold, as its export will

    @property
    def step_s(self) -> float:
        """The median step time, in seconds."""
        return statistics.median(self.steps_s)

    @property
    def tokens_per_s(self) -> float:
        """The tokens (or samples) a second at the median step time."""
        return self.tokens_per_step / self.step_s

    @property
    def sustained_s(self) -> float:
        """The seconds of a step in a long run, with recurring stalls. Layouts are ranked by it."""
        return self.mean_s or self.step_s

    @property
    def sustained_per_s(self) -> float:
        """The tokens (or samples) a second in a long run."""
        return self.tokens_per_step / self.sustained_s

    @property
    def peak_mib(self) -> float | None:
        """The peak of allocated memory in MiB, or else that of reserved memory."""
        return self.mem_alloc_mib or self.mem_reserved_mib

    @property
    def error(self) -> float:
        """The standard error of `sustained_s`, as a share of it."""
        return max(_LEAST_ERROR, self.mean_error)

    def __str__(self) -> str:
        text = f"{self.sustained_s:#.4g} s a step, {rate(self.sustained_per_s)} {self.unit}/s"
        if self.real_tokens_per_s and self.unit == "samples":
            text += f", {rate(self.real_tokens_per_s)} real tokens/s"
        if self.source != "measured":
            text += f" ({self.source})"
        if not self.is_steady:
            text += ", still speeding up"
        if self.peak_mib is not None:
            text += f", {self.peak_mib:,.1f} MiB at the peak"
            text += " and climbing" if self.is_memory_climbing else ""
        if self.data_wait_s is not None:
            text += f", {self.data_wait_s / self.sustained_s:.0%} waiting for data"
        return text


Settings = tuple[tuple[str, tuple[float, ...]], ...]  # each one's name, with its distinct values


@dataclass(frozen=True)
class Batch:
    """What a model was fed between two optimizer steps, over the data-parallel ranks."""

    samples: float
    tokens: float  # or the elements of other inputs
    variance: float  # of a sample's tokens
    digest: float  # the same for the same values, in any order
    has_padding: bool = False  # `tokens` may count it
    is_text: bool = True


@dataclass(frozen=True)
class Fingerprint:
    """What the probe measured of the job that a trial trains. measure/same_job.py compares two."""

    settings: Settings = ()  # of the optimizer
    schedule: Settings = ()  # these follow from the steps that a trial is told to take
    planned_steps: int = 0  # those steps
    batch: Batch | None = None
    sums: tuple[tuple[str, float], ...] = ()  # over the trained elements
    weights: tuple[float, ...] = ()  # a sketch, as is the first step's gradient
    gradient: tuple[float, ...] = ()
    rounding: float = 0  # the relative error of its coarsest arithmetic
    is_perturbed: bool = False  # its weights were moved by that error, to measure the floor
    neighbours: str | None = None  # what makes samples depend on each other; empty if nothing does
    survived: tuple[str, ...] = ()  # the worst cases that it ran
    problem: str | None = None  # why the probe measured no more


@dataclass(frozen=True)
class Bottleneck:
    """A cause of slowness that a profile shows."""

    cause: str
    share: float  # of the step, which is the most that a fix could save
    evidence: str
    kind: str = ""  # where a cause has several fixes

    @property
    def what(self) -> str:
        """Where the time goes, without the figures, as in `saving checkpoints`."""
        return self.evidence.split(" go to ", 1)[-1]

    @property
    def speedup(self) -> float:
        """The most that a fix could gain."""
        return 1 / max(0.01, 1 - self.share)


@dataclass(frozen=True)
class StepProfile:
    """Where a step's time goes, as the mean over the ranks."""

    step_s: float
    shares: tuple[tuple[str, float], ...]  # they add up to 1
    bottlenecks: tuple[Bottleneck, ...] = ()  # the largest first
    spare_workers: int = 0  # the further loader workers that each rank's share of memory holds
    problem: str | None = None  # why there is no trace, so that only the timers' causes are known


@dataclass(frozen=True)
class Checks:
    """What the probe is to do in a launch, beside taking its fingerprint."""

    perturbs: bool = False
    tests_neighbours: bool = True
    tries_worst: bool = True


@dataclass(frozen=True)
class Result:
    """How a trial ended, with its measurement or the cause of its failure."""

    outcome: Outcome
    measurement: Measurement | None = None  # exactly when the outcome is ok
    cause: str | None = None
    log: str | None = None  # the file in the trial's folder that shows the cause
    wall_s: float | None = None
    hosts: tuple[str, ...] = ()
    is_suspected: bool = False  # out of memory, but no allocator has said so
    software: tuple[tuple[str, str], ...] = ()  # each package with its version
    blamed: str | None = None  # the host at fault, where a node may be the cause
    steps: tuple[StepRecord, ...] = ()
    invocation: str | None = None  # the `tune run` or `resume` that ran it
    blames_short_steps: bool = False  # so the study's later trials run whole ones
    fingerprint: Fingerprint | None = None  # None if the probe could not follow a step
    worst_case: str | None = None  # the one on which it ran out of memory
    is_settled: bool = False  # its layout gets no other try, whatever the outcome's policy
    profile: StepProfile | None = None

    @property
    def retry(self) -> str:
        """When its layout gets another try: `never`, `if new` or `always`, as in `Policy`."""
        if self.is_settled:
            return "never"
        return "always" if self.is_suspected else self.outcome.policy.retry


INTERRUPTED = Result(Outcome.INTERRUPTED, cause="the search was stopped during this trial")


@dataclass(frozen=True)
class Trial:
    """One run of one layout, in the search or in the final."""

    number: int
    layout: Layout
    result: Result | None  # None while it runs
    phase: Phase = "search"

    @property
    def outcome(self) -> Outcome | None:
        """How it ended, or None while it runs."""
        return self.result.outcome if self.result else None

    @property
    def state(self) -> State:
        """Its outcome as one of Optuna's states, or `running`."""
        return self.result.outcome.policy.state if self.result else "running"

    @property
    def measurement(self) -> Measurement | None:
        """Its figures, or None unless it ended well."""
        return self.result.measurement if self.result else None

    @property
    def fingerprint(self) -> Fingerprint | None:
        """What the probe measured of its job, if it ended well."""
        return self.result.fingerprint if self.result else None

    @property
    def is_whole(self) -> bool:
        """True if it was timed as its export will run: in whole steps, from a cold start."""
        found = self.measurement
        return found is not None and (found.is_whole or self.phase == "confirm")

    @property
    def is_void(self) -> bool:
        """True if it ended in a way that says nothing about the layout and costs no budget."""
        return self.outcome is not None and not self.outcome.policy.spends_budget

    @property
    def conditions(self) -> tuple[str | None, frozenset[str]]:
        """The invocation and the hosts that ran it. Times compare only under equal conditions."""
        if self.result is None:
            return None, frozenset()
        return self.result.invocation, frozenset(self.result.hosts)


def needs_whole_steps(trials: Sequence[Trial]) -> bool:
    """True if a layout failed on short steps, and has not failed on whole ones too."""
    failed = {t.layout for t in trials if t.state == "failed" and not t.is_void}
    return any(t.result and t.result.blames_short_steps and t.layout not in failed for t in trials)


@dataclass(frozen=True)
class Ending:
    """Why a study stopped, and who had won."""

    reason: str
    is_cut_short: bool = False  # by a limit in time
    untried: int = 0  # the layouts that were left, if a budget ended the search
    likeliest: tuple[Layout, ...] = ()  # the most promising of those
    winner: int | None = None  # the number of its trial
    criteria: str = ""  # `Spec.criteria` at that time; under others, the winner is chosen anew
