"""What a trial's ranks report, checked as it comes and passed on to the stopwatch.

A reading is one record parsed from a rank's log: a step, a memory peak, or a `Fact`, a setting that
the run really had. The timekeeper is the first rank to print a step, and only its steps are timed.
A step is "applied" unless the optimizer skipped it.
"""

import math
import statistics
import time
from collections import defaultdict
from dataclasses import replace

from tuner.dispatch.base import Failure, OnStep
from tuner.dispatch.trial.fingerprint import Ranks
from tuner.dispatch.trial.stopwatch import Stopwatch
from tuner.logs.readings import Fact, JobReport, Peak, Reading, Step
from tuner.records import Outcome

_MOST_SKIPS = 32  # in a row; fp16 needs about 20 to bring its loss scale down from 2^32
_MOST_BAD_LOSSES = 3  # in a row, on skipped steps; no loss scale cures the forward pass


class Observer:
    """Checks the ranks' readings for a wrong layout or bad numerics, and feeds the stopwatch."""

    def __init__(self, stopwatch: Stopwatch, on_step: OnStep, ranks: Ranks | None = None) -> None:
        self._stopwatch, self._on_step, self._began = stopwatch, on_step, time.monotonic()
        self._expected = {"gbs": stopwatch.layout.gbs, "gpus": stopwatch.job.gpus}
        for knob in ("mp", "pp"):  # at 1 it may not be searched, and a template may fix its size
            if (size := getattr(stopwatch.layout, knob)) > 1:
                self._expected[knob] = size
        each = stopwatch.layout.dp * stopwatch.layout.mbs
        self._short_batches = {count * each for count in stopwatch.counts}
        self._logged_batch: dict[int, object] = {}  # by rank, in a trial with `counts`
        self._last: Step | None = None
        self._seen: set[tuple[int, float, str, bool]] = set()
        self._losses: dict[int, float] = {}  # by step, from the other ranks
        self._shares: defaultdict[int, dict[int, Step]] = defaultdict(dict)  # by step and rank
        self.timekeeper: int | None = None  # the first rank to print a step; only it is timed
        self.skipped: list[Step] = []  # since the last applied step
        self.repeats = 0
        self.ranks = ranks or Ranks()
        self.failure: Failure | None = None
        self.is_closed = False  # the launch runs on only for its profile

    def take(self, rank: int, reading: Reading) -> None:
        """Handles one reading from a rank, and sets `failure` if it shows one."""
        if self.is_closed and not isinstance(reading, JobReport):
            return
        if isinstance(reading, Step) and reading.rank_loss is not None:
            self._add_share(rank, reading)
        match reading:
            case JobReport(fields):
                self.ranks.take(rank, fields)
            case Peak():
                self._stopwatch.add_peak(reading)
            case Fact("gbs", value) if value in self._short_batches:
                self._logged_batch[rank] = value
            case Fact(column, value) if self._expected.get(column, value) != value:
                cause = f"it ran with {column} {value}, and {self._expected[column]} was asked for"
                self._fail(Outcome.INVALID_CONFIG, cause, rank)
            case Step(number, _, loss, True) if not math.isfinite(loss or 0):
                self._fail(Outcome.NUMERIC, f"the loss of step {number} is {loss}", rank)
            case Step() if self.timekeeper in (None, rank):
                self._time_step(rank, reading)
            case Step(number, _, float(loss), True) if number not in self._losses:
                self._losses[number] = loss
                self._stopwatch.add_loss(reading)

    def _add_share(self, rank: int, step: Step) -> None:
        """Keeps a rank's own loss and tokens, and combines them once every rank has reported."""
        shares = self._shares[step.number]
        shares[rank] = step
        if len(shares) == self._stopwatch.job.gpus:
            loss = statistics.fmean(each.rank_loss or 0 for each in shares.values())
            if step.is_applied and math.isfinite(step.grad_norm or 0) and not math.isfinite(loss):
                self._fail(Outcome.NUMERIC, f"the loss of step {step.number} is {loss}", rank)
            self._losses[step.number] = loss
            self._stopwatch.add_loss(replace(step, loss=loss))
            tokens = sum(each.rank_tokens or 0 for each in shares.values())
            layout = self._stopwatch.layout  # the ranks of one replica all get the same samples
            self._stopwatch.real_tokens[step.number] = tokens / (layout.mp * layout.cp)

    def _time_step(self, rank: int, step: Step) -> None:
        """Passes a step of the timekeeper to the stopwatch, unless it is a repeat.

        It also fails the trial if too many steps in a row were skipped or had no finite loss.
        """
        if self.timekeeper is None:
            self.timekeeper, self._stopwatch.launch_s = rank, time.monotonic() - self._began
        if not math.isfinite(step.grad_norm or 0):  # no optimizer can apply that
            step = replace(step, is_applied=False)
        if self._is_repeat(step):
            self.repeats += 1
            return
        if counts := self._stopwatch.counts:
            step = replace(step, micro_batches=counts[min(max(step.number, 1), len(counts)) - 1])
            self._check_batch(rank, step)
        self.skipped = [] if step.is_applied else [*self.skipped, step]
        bad = sum(not math.isfinite(each.loss or 0) for each in self.skipped[-_MOST_BAD_LOSSES:])
        if bad == _MOST_BAD_LOSSES:
            self._fail(Outcome.NUMERIC, f"the loss of step {step.number} is {step.loss}", rank)
        elif len(self.skipped) >= _MOST_SKIPS:
            self._fail(Outcome.NUMERIC, self.skips_cause, rank)
        has_loss = step.loss is not None
        self._stopwatch.add(step if has_loss else replace(step, loss=self._losses.get(step.number)))
        self._on_step(step)

    def _check_batch(self, rank: int, step: Step) -> None:
        """Fails the trial if a short step's batch in the log is not the one that was asked for."""
        asked = self._stopwatch.layout.with_micro_batches(step.micro_batches or 1).gbs
        if (logged := self._logged_batch.pop(rank, asked)) != asked:
            cause = f"step {step.number} ran with gbs {logged}, and {asked} was asked for"
            self._fail(Outcome.INVALID_CONFIG, cause, rank)

    @property
    def skips_cause(self) -> str:
        """The cause to report when too many steps in a row were skipped."""
        return f"{len(self.skipped)} steps in a row were skipped, or had no finite gradient"

    def _is_repeat(self, step: Step) -> bool:
        """Remembers a step, and returns whether it was already printed, as by two log handlers.

        A skipped step may share its number with the step next to it, and is no repeat for that.
        """
        last, key = self._last, (step.number, step.step_s, str(step.loss), step.is_applied)
        follows_same_number = last is not None and last.is_applied and last.number == step.number
        is_repeat = key in self._seen or (follows_same_number and step.is_applied)
        self._last = step
        self._seen.add(key)
        return is_repeat

    def _fail(self, outcome: Outcome, cause: str, rank: int) -> None:
        """Records a failure, unless there is an earlier one."""
        self.failure = self.failure or Failure(outcome, cause, rank)
