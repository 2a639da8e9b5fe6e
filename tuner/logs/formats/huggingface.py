"""Hugging Face's Trainer. It prints a cumulative time, and only if it counts its tokens."""

import math
import re
from collections.abc import Iterator

from tuner.logs.readings import (
    WHOLE,
    Fact,
    Reader,
    Reading,
    Started,
    Step,
    number_after,
    positive_after,
)

_RECORD = re.compile(r"\{['\"](?:loss|train_runtime)['\"]: [^{}]*\}")
TOTAL_BATCH = re.compile(r"Total train batch size \(w\. parallel[^)]*\) = (\d[\d,]{0,12})")
# Only the training bar has no title.
_BAR = re.compile(
    rf"(?<![:\d ]) *\d+%\|[^|]*\| ({WHOLE})/(\d+) \[[\d:]+<[\d:]+, +(\d+\.\d+)(s/it|it/s)"
)
_PREFIX = re.compile(r"^\s*(\[\w+\]|\d+):")


class HuggingFaceLog(Reader):
    """Reads Trainer's records. Step times come from its runtime, or else its progress bar."""

    def __init__(self) -> None:
        self._number, self._runtime_s = 0, 0.0
        self._bar: Step | None = None
        self._bar_total: str | None = None
        self._overflowed = self._has_steps = False

    def read(self, line: str) -> Iterator[Reading]:
        if "Total train" in line and (match := TOTAL_BATCH.search(line)):
            yield Fact("gbs", int(match[1].replace(",", "")))
        elif "***** Running training" in line:
            self._bar = self._bar_total = None
            yield Started()
        elif "OVERFLOW!" in line:
            self._overflowed = True
        if "%|" in line:
            self._follow_bar(_PREFIX.sub("", line))
        if "{" in line:
            for record in _RECORD.findall(line):
                for step in self._step(record):
                    self._has_steps = True
                    yield step

    def _follow_bar(self, line: str) -> None:
        """Keeps the latest step number and step time of the training progress bar."""
        for number, total, rate, unit in _BAR.findall(line):
            self._bar_total = self._bar_total or total  # evaluation has a bar of its own
            if total == self._bar_total and float(rate):
                self._bar = Step(int(number), float(rate) if unit == "s/it" else 1 / float(rate))

    def _step(self, record: str) -> Iterator[Step]:
        loss, bar = number_after("loss", record), self._bar
        if loss is None:  # the closing summary: a mean, with the warm-up in it
            rate = positive_after("train_steps_per_second", record)
            if rate and not self._has_steps:
                yield Step(1, 1 / rate)
            return
        number = bar.number if bar and bar.number > self._number else self._number + 1
        runtime_s = positive_after("train_runtime", record)
        norm = number_after("grad_norm", record)
        is_applied = math.isfinite(norm or 0) and not self._overflowed
        if runtime_s and runtime_s > self._runtime_s:
            step_s = (runtime_s - self._runtime_s) / (number - self._number)
            yield Step(number, step_s, loss, is_applied, grad_norm=norm)
        elif bar and not runtime_s:
            yield Step(number, bar.step_s, loss, is_applied, grad_norm=norm)
        self._number, self._runtime_s, self._overflowed = number, runtime_s or 0, False
