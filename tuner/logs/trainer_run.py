"""A saved log of Hugging Face's Trainer or of a trainer built on it, or any log with a bar.

Such a log may have up to three clocks: the progress bar's, the `elapsed_time` in the records of
ms-swift and LLaMA-Factory, and the `train_runtime` in Trainer's own. The one that spans the most
ticks is used. That is known only at the end, so this reader is not for live trials.
"""

import re
from collections.abc import Iterator

from tuner.logs.formats import bars
from tuner.logs.formats.bars import CLOCK, Bars, clock_s
from tuner.logs.formats.huggingface import TOTAL_BATCH
from tuner.logs.progress import Progress
from tuner.logs.readings import (
    WHOLE,
    Fact,
    Peak,
    Reader,
    Reading,
    Step,
    number_after,
    positive_after,
    resolution_of,
)

_IS = r"""['"]: ['"]?"""  # between a record's key and its value
_FIGURE = r"(\d{1,9}(?:\.\d+)?(?:e[-+]\d\d)?)"
_LOSS = re.compile(rf"""loss(?<=['"]loss){_IS}(?:{_FIGURE}|-|nan|NaN|inf)""")
_COUNT = re.compile(rf"""['"](current_steps|global_step/max_steps|iteration){_IS}({WHOLE})""")
_STEP = re.compile(rf"""['"](?:global_)?step{_IS}({WHOLE})""")
_RUNTIME = re.compile(rf"train_runtime{_IS}{_FIGURE}")
_SPEED = re.compile(rf"train_speed\((s/it|iter/s)\){_IS}{_FIGURE}")
# `1 day, 2:03:04` in LLaMA-Factory, and `1d 2h 3m 4s` in ms-swift.
_ELAPSED = re.compile(
    rf"elapsed_time{_IS}(?:({WHOLE})(?:d| days?,) )?"
    rf"(?:{CLOCK}|(?:({WHOLE})h )?(?:({WHOLE})m )?({WHOLE})s)"
)
# In GiB: axolotl's, LLaMA-Factory's and ms-swift's.
_ALLOCATED = re.compile(rf"(?:memory/max_(?:mem_)?|vram_)allocated[ (GgiBb)]*{_IS}{_FIGURE}")
_RESERVED = re.compile(
    rf"(?:memory/device_(?:mem_)?reserved|vram_reserved|memory(?=\(G))[ (GgiBb)]*{_IS}{_FIGURE}"
)
_TOTAL_STEPS = re.compile(r"Total optimization steps = (\d[\d,]{0,12})")
_LOGGING_STEPS = re.compile(r"""logging_steps['"]?(?:=|: )([1-9]\d{0,8})(?:\.0)?(?![\d.])""")
_LONGEST_RECORD = 100  # lines, in an indented JSON file
_RATE_ROUNDING = 0.0005
_MISCOUNTED = 1.5  # times the run's mean step: records this far apart are of several steps each


class TrainerRunLog(Reader):
    """Reads the records and the bars of a whole log, and yields what they show at its end.

    It yields settings, with the trainer as `framework`, only if it saw more than a bar.
    """

    cues = (
        *("loss'", 'loss"', "_per_second", "eval_runtime", "logging_steps", "Traceback ("),
        *("Total train", "Total optim", "***** Running", "ing training from", "Resumed from"),
        *bars.CUES,
    )

    def __init__(self) -> None:
        self._bars, self._elapsed, self._runtime = Bars(), Progress(), Progress()
        self._unnumbered = Progress()  # `train_runtime`, where nothing says which step it is of
        self._facts: dict[str, int | str] = {}
        self._gib = {_ALLOCATED: 0.0, _RESERVED: 0.0}
        self._indented: list[str] = []  # the lines of a record of trainer_state.json, so far
        self._logging_steps, self._total_steps = 1, 0
        self._losses, self._loss_sum, self._evaluations_s = 0, 0.0, 0.0
        self._mean_s: float | None = None  # from the closing summary
        self._is_resumed = False

    def read(self, line: str) -> tuple[()]:
        if not (line := line.strip()):
            return ()
        if self._indented:
            if line[0] == '"' and line[-1] != "{" and len(self._indented) < _LONGEST_RECORD:
                self._indented.append(line)
                return ()
            self._close_indented()
        if self._bars.read(line) and line[-1] == "]" and "{" not in line:
            return ()
        if line.endswith("{"):
            self._indented = ["{"]
        for text in filter(None, line.split("{")):
            self._read_text(text)
        return ()

    def finish(self) -> Iterator[Reading]:
        self._close_indented()
        yield from (Fact(column, value) for column, value in self._facts.items())
        yield Peak(*(gib * 1024 or None for gib in self._gib.values()))
        yield from self._steps()

    def _steps(self) -> list[Step]:
        """Returns the finest clock's steps, or else a mean over the run, with its warm-up in it."""
        if self._total_steps:
            self._bars.forget_untitled(lambda bar: bar.total != self._total_steps)
        bar = self._bars.training()
        counters = [*([bar.progress] if bar else []), self._elapsed]
        for clock in sorted([self._runtime, *counters], key=lambda each: -each.ticks):
            if steps := clock.steps():
                return steps
        means = [step for counter in counters for step in counter.mean_since_start()]
        means += [Step(1, self._mean_s)] if self._mean_s else []
        if self._is_resumed:  # the count includes the steps of earlier runs, and the clock does not
            means = []
        steps = self._unnumbered.steps()
        if steps and not (means and steps[-1].step_s > _MISCOUNTED * means[0].step_s):
            return steps
        return means[:1]

    def _close_indented(self) -> None:
        record, self._indented = " ".join(self._indented), []
        self._read_text(record)

    def _read_text(self, text: str) -> None:
        """Takes a record, which may have lost a brace in pasting, or the text around records."""
        if loss := _LOSS.search(text):
            self._read_step(text, float(loss[1] or 0))
        elif "train_steps_per_second" in text:
            self._read_summary(text)
        elif "eval_runtime" in text:
            self._read_evaluation(text)
        elif "Total " in text:
            if match := re.search(TOTAL_BATCH, text):
                self._facts |= {"framework": "hf-trainer", "gbs": int(match[1].replace(",", ""))}
            elif match := _TOTAL_STEPS.search(text):
                self._total_steps = int(match[1].replace(",", ""))
        elif "***** Running" in text:
            self._bars.takes_new_untitled = "Running training" in text
            if self._bars.takes_new_untitled:
                self._bars.forget_untitled(lambda bar: bar.is_finished)
        elif "Traceback (" in text and not self._losses:
            self._bars.forget_untitled(lambda bar: bar.is_finished)
        elif "logging_steps" in text and (match := _LOGGING_STEPS.search(text)):
            self._logging_steps = int(match[1])
        elif "ing training from" in text or "Resumed from" in text:
            self._is_resumed = True

    def _read_step(self, record: str, loss: float) -> None:
        self._facts.setdefault("framework", "hf-trainer")
        self._losses, self._loss_sum = self._losses + 1, self._loss_sum + loss
        self._bars.takes_new_untitled = True
        if "elapsed_time" in record:
            self._read_elapsed(record)
        if runtime := _RUNTIME.search(record):
            step, bar = _STEP.search(record), self._bars.latest()
            number = int(step[1]) if step else bar.count if bar else None
            clock = self._unnumbered if number is None else self._runtime
            number = self._losses * self._logging_steps if number is None else number
            clock.add(number, float(runtime[1]), None, resolution_of(runtime[1]))
        if "memory" in record or "vram" in record:
            for pattern, most in self._gib.items():
                if gib := pattern.search(record):
                    self._gib[pattern] = max(most, float(gib[1]))

    def _read_evaluation(self, record: str) -> None:
        """Drops the evaluation's bar, which has no title either."""
        seconds = number_after("eval_runtime", record) or 0
        steps = seconds * (number_after("eval_steps_per_second", record) or 0)
        self._evaluations_s += seconds
        self._bars.takes_new_untitled = True
        self._bars.forget_untitled(
            lambda bar: (
                bar.longest_s <= seconds + 1
                and (bar.is_finished or abs((bar.total or 0) - steps) <= 1 + steps / 50)
            )
        )

    def _read_elapsed(self, record: str) -> None:
        """Takes the count and the clock in a record of ms-swift or LLaMA-Factory."""
        count, elapsed = _COUNT.search(record), _ELAPSED.search(record)
        if not (count and elapsed):
            return
        if count[1] == "iteration":
            self._facts["framework"] = "megatron-swift"
        days, clock, hours, minutes, seconds = elapsed.groups("0")
        whole_s = ((int(days) * 24 + int(hours)) * 60 + int(minutes)) * 60 + int(seconds)
        mean_s = None
        if (speed := _SPEED.search(record)) and (figure := float(speed[2])):
            mean_s = figure if speed[1] == "s/it" else 1 / figure
        self._elapsed.add(int(count[2]), whole_s + (clock_s(clock) if elapsed[2] else 0), mean_s)

    def _read_summary(self, record: str) -> None:
        """Takes the closing record. Any new bar after it is of an evaluation."""
        rate = positive_after("train_steps_per_second", record)
        seconds = positive_after("train_runtime", record) or 0
        self._facts.setdefault("framework", "hf-trainer")
        self._bars.takes_new_untitled = False
        self._bars.forget_untitled(lambda bar: bar.is_finished and bar.longest_s < seconds / 2)
        if not (step := _STEP.search(record)):
            self._mean_s = 1 / rate if rate else None
            return
        # trainer_state.json has the whole history, also of a resumed run. That shows in its rate,
        # or in old releases in its loss, as they divide its own steps' losses by all of the steps.
        steps, loss = int(step[1]), number_after("train_loss", record) or 0
        is_whole = rate and seconds and abs(steps / seconds - rate) <= _RATE_ROUNDING
        is_whole = is_whole and loss * self._losses >= 0.9 * self._loss_sum
        training_s = seconds - self._evaluations_s
        self._mean_s = training_s / steps if is_whole and steps and training_s > 0 else None
