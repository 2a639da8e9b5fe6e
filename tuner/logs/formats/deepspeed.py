"""DeepSpeed's own timer, and its pipeline engine's."""

import re
import statistics
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from tuner.logs.readings import (
    WHOLE,
    Fact,
    Peak,
    Reader,
    Reading,
    Step,
    number_after,
    positive_after,
    stamp_s,
)

_PIPELINE = re.compile(rf"\bsteps: ({WHOLE}) (loss: .{{1,200}}?samples/sec: [\d.]+)")
_OLD_STEP = re.compile(rf"\b\d+/({WHOLE}), (?:RunningAvg)?SamplesPerSec")
_BATCH = re.compile(rf"\btrain_batch_size(?: \.+ |\"?\s*[:=] ?)({WHOLE})")
_USAGE = re.compile(r"\bMax_MA (\d+(?:\.\d+)?) GB\s+CA [\d.]+ GB\s+Max_CA (\d+(?:\.\d+)?) GB")
_MOST_HELD = 20  # reports to collect before estimating a batch size that is never printed
_UNTIMED_STEPS = 2  # first steps, which the running mean leaves out


class _Rate(NamedTuple):
    """One throughput report of the timer, with its step number and its time stamp in seconds."""

    number: int
    samples_per_s: float
    is_applied: bool
    at_s: float | None


class DeepSpeedLog(Reader):
    """Reads DeepSpeed's log. Its timer prints rates, so steps wait until the batch is known."""

    cues = ("train_batch_size", "log_history", "skipped=", "Max_MA", "iter time", "SamplesPerSec")

    def __init__(self) -> None:
        self._gbs: int | None = None
        self._held: list[_Rate] = []
        self._skipped = 0.0
        self._has_skipped = self._is_trainer_state = False
        self._total: tuple[int, float] = (0, 0.0)  # timed steps, and their seconds for each sample

    def read(self, line: str) -> Iterator[Reading]:
        self._is_trainer_state |= '"log_history":' in line  # its batch is that of one process
        has_batch = "train_batch_size" in line and not self._is_trainer_state
        if has_batch and (match := _BATCH.search(line)) and int(match[1]):
            self._gbs = int(match[1])
            yield Fact("gbs", self._gbs)
        if "skipped=" in line and (skipped := number_after("skipped", line)) is not None:
            self._has_skipped, self._skipped = skipped > self._skipped, skipped
        if "Max_MA" in line:
            for allocated, reserved in _USAGE.findall(line):
                yield Peak(float(allocated) * 1024, float(reserved) * 1024)
        if "iter time" in line:
            yield from self._pipeline_steps(line)
        if "SamplesPerSec" in line:
            yield from self._timer(line)

    def finish(self) -> Iterator[Reading]:
        """Yields the held rate reports as steps, estimating the global batch if none was printed.

        It also runs in mid-log. If the batch cannot be estimated, the reports are dropped.
        """
        held, self._held = self._held, []
        # The batch is the rate times the seconds per step between two time stamps.
        batches = [
            b.samples_per_s * (b.at_s - a.at_s) / (b.number - a.number)
            for a, b in pairwise(held)
            if a.at_s and b.at_s and b.at_s > a.at_s and b.number > a.number
        ]
        if self._gbs is None and batches:
            self._gbs = max(1, round(statistics.median(batches)))
            yield Fact("gbs", self._gbs)
        if self._gbs:
            for rate in held:
                yield Step(rate.number, self._gbs / rate.samples_per_s, None, rate.is_applied)

    def _pipeline_steps(self, line: str) -> Iterator[Reading]:
        """Yields the global batch and the step for each of the pipeline engine's reports."""
        for number, record in _PIPELINE.findall(line):
            step_s = positive_after(r"iter time \(s\)", record)
            if step_s and (rate := positive_after("samples/sec", record)):
                yield Fact("gbs", self._gbs or max(1, round(step_s * rate)))
                yield Step(int(number), step_s, number_after("loss", record), not self._has_skipped)

    def _timer(self, line: str) -> Iterator[Reading]:
        """Holds a timer line's rate, and yields those held once the batch is known or many wait.

        The line's memory peak is yielded at once.
        """
        if gibibytes := re.search(r"MaxMemAllocated=(\d+(?:\.\d+)?)GB", line):
            yield Peak(alloc_mib=float(gibibytes[1]) * 1024)
        old = _OLD_STEP.search(line)
        number = int(old[1] if old else positive_after("global_step", line) or 0)
        rate = positive_after("CurrSamplesPerSec", line) or self._rate_since_last(number, line)
        if number and rate:
            self._held.append(_Rate(number, rate, not self._has_skipped, stamp_s(line)))
        if self._gbs or len(self._held) >= _MOST_HELD:
            yield from self.finish()

    def _rate_since_last(self, number: int, line: str) -> float | None:
        """Derives samples/s from the last report to step `number`, out of the two running means.

        Old releases print only that mean.
        """
        mean = positive_after("(?:RunningAvg)?SamplesPerSec", line)
        if mean is None:
            return None
        (steps, seconds), self._total = (
            self._total,
            (number - _UNTIMED_STEPS, (number - _UNTIMED_STEPS) / mean),
        )
        more_steps, more_s = self._total[0] - steps, self._total[1] - seconds
        return more_steps / more_s if more_steps > 0 and more_s > 0 else mean
