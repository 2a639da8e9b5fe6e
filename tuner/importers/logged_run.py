"""A whole log, as one run.

A short step runs only some of a step's micro-batches, to save time. A whole step's time is
extrapolated from a pair of them.
"""

import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, islice

from tuner.logs.errors.failures import Classifier, RootCause
from tuner.logs.formats.known import FORMATS
from tuner.logs.pattern import PatternLog
from tuner.logs.readings import Fact, Peak, Reading, Step
from tuner.space.shortening import ShortStepPairs

_WARM_UP = 2  # steps; Megatron-LM's second line has the first step's time in it too
_BLOCK_LINES = 512
# Words that show which of its relatives printed Megatron-LM's lines. The first that matches wins.
_MEGATRON_RELATIVES = {
    "megatron-swift": ("[INFO:swift]", "| memory(GiB)"),
    "megatron-bridge": ("s GPU utilization: ", "mem-max-reserved-gigabytes"),
    "megatron-deepspeed": ("DeepSpeed", "[deepspeed]", "actual seqlen", "actual_seqlen", "TFLOPs"),
}
# Formats that are printed beside others, and may have the settings or the peak that those lack.
_SUPPLEMENTS = ("megatron-bridge", "hf-trainer", "deepspeed")


@dataclass
class LoggedRun:
    """What a log says of its run: settings, step times, peak memory and failure."""

    framework: str | None = None
    facts: dict[str, bool | int | float | str] = field(default_factory=dict)
    steps_s: list[float] = field(default_factory=list)  # the time of every step that was read
    steady_s: list[float] = field(default_factory=list)  # without warm-up and skipped steps
    peak: Peak = field(default_factory=Peak)
    failure: RootCause | None = None
    _last: Step | None = None
    _pairing: ShortStepPairs = field(default_factory=ShortStepPairs)

    def add(self, readings: Iterable[Reading]) -> None:
        """Records settings, peaks and steps. A step that is printed twice counts once."""
        for reading in readings:
            if isinstance(reading, Peak):
                self.peak = self.peak.highest(reading)
            elif isinstance(reading, Fact):
                previous = self.facts.get(reading.column, reading.value)
                if reading.column == "gbs" and previous != reading.value:
                    self.steady_s.clear()  # the batch is ramping up, and only the last one counts
                self.facts[reading.column] = reading.value
            elif isinstance(reading, Step):
                if self._last and self._last.number == reading.number:
                    continue
                self.steps_s.append(reading.step_s)
                if reading.is_applied and self._last and reading.number > _WARM_UP:
                    whole = self._micro_batches if reading.micro_batches else 1
                    timed = reading.micro_batches, reading.step_s
                    self.steady_s += self._pairing.whole_s(*timed, whole)
                self._last = reading

    @property
    def step_s(self) -> float | None:
        """The median steady step in seconds, or else the last if it was whole and applied."""
        if self.steady_s:
            return statistics.median(self.steady_s)
        last = self._last
        return last.step_s if last and last.is_applied and not self.is_extrapolated else None

    @property
    def is_extrapolated(self) -> bool:
        """True if the last step ran only some of a whole step's micro-batches."""
        return bool(self._last and self._last.micro_batches not in (None, self._micro_batches))

    @property
    def _micro_batches(self) -> int:
        """The number of micro-batches in a whole step."""
        match [self.facts.get(name) for name in ("gbs", "dp", "mbs")]:
            case [int(gbs), int(dp), int(mbs)] if dp * mbs:
                return gbs // (dp * mbs)
        return (self._last and self._last.micro_batches) or 1


def read_run(lines: Iterable[str], step_time: str | None = None) -> LoggedRun:
    """Reads a log in every known format, and keeps the first with steps, or else with settings.

    With the pattern `step_time`, the steps are its matches alone.
    """
    stated = {} if step_time is None else {"--step-time": PatternLog(step_time)}
    readers = stated | {name: make() for name, make in FORMATS.items()}
    runs = {name: LoggedRun() for name in readers}
    classifier, relatives, remaining = Classifier(), set[str](), iter(lines)
    while block := list(islice(remaining, _BLOCK_LINES)):
        for line in block:
            classifier.feed(0, line)
        text = "\n".join(block)
        shapes = b"\n".join(set(_shape(text).split(b"\n")))  # far less to search than the text
        for name, reader in readers.items():
            if _may_hold(shapes, reader.cues):
                runs[name].add(chain.from_iterable(map(reader.read, block)))
        for name, words in _MEGATRON_RELATIVES.items():
            if name not in relatives and _may_hold(shapes, words):
                relatives.update(name for word in words if word in text)
    for name, reader in readers.items():
        runs[name].add(reader.finish())

    matched = runs.pop("--step-time", None)
    framework, known = _known_format(runs)
    if framework == "megatron-lm":
        framework = next((name for name in _MEGATRON_RELATIVES if name in relatives), framework)
    sources = [known, *(runs[name] for name in _SUPPLEMENTS)]
    facts = {column: value for each in reversed(sources) for column, value in each.facts.items()}
    facts.pop("framework", None)
    peak = next((each.peak for each in sources if each.peak != Peak()), Peak())
    timed, failure = matched or known, classifier.root_cause
    return replace(timed, framework=framework, facts=facts, peak=peak, failure=failure)


def _shape(text: str) -> bytes:
    """Returns text without its digits, decimal or hexadecimal. Most lines of a log then repeat."""
    return text.encode(errors="replace").translate(None, b"0123456789abcdef")


def _may_hold(shapes: bytes, words: Iterable[str]) -> bool:
    return any(_shape(word) in shapes for word in words)


def _known_format(runs: Mapping[str, LoggedRun]) -> tuple[str | None, LoggedRun]:
    """Returns the trainer's name, and the run as read by the format that knows the most."""
    bar = LoggedRun() if runs["hf-trainer"].facts else runs["hf-trainer"]  # with no trainer
    named = {name: run for name, run in runs.items() if run is not bar}
    stepping = [name for name, run in named.items() if run.steps_s]
    name = next(iter(stepping or [name for name, run in named.items() if run.facts]), None)
    # Beside a trainer that prints its steps itself and printed none, a bar is of something else.
    if name is None or (bar.steps_s and not stepping and name == "deepspeed"):
        return name, bar
    return str(named[name].facts.get("framework", name)), named[name]
