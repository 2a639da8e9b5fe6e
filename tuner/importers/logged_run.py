"""A whole log, as one run.

A short step runs only some of a step's micro-batches, to save time. A whole step's time is
extrapolated from a pair of them.
"""

import statistics
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

from tuner.logs.failures import Classifier, RootCause
from tuner.logs.formats import FORMATS
from tuner.logs.pattern import PatternLog
from tuner.logs.readings import Fact, Peak, Reading, Step
from tuner.space.shortening import ShortStepPairs

_WARM_UP = 2  # steps; Megatron-LM's second line has the first step's time in it too
_DEEPSPEED_MARKERS = ("DeepSpeed", "[deepspeed]", "actual seqlen", "actual_seqlen", "TFLOPs")


@dataclass(frozen=True)
class LoggedRun:
    """What a whole log says of its run: settings, step times, peak memory and failure."""

    framework: str | None
    facts: Mapping[str, bool | int | float | str]
    steps_s: list[float]  # the time of every step that was read
    steady_s: list[float]  # without warm-up and skipped steps
    step_s: float | None  # the median of `steady_s`, or else the last step's time
    peak: Peak
    failure: RootCause | None
    is_extrapolated: bool = False  # True if `steady_s` was extrapolated from short steps


@dataclass
class _Tally:
    """Accumulates the readings of one log format."""

    facts: dict[str, bool | int | float | str] = field(default_factory=dict)
    steps_s: "array[float]" = field(default_factory=lambda: array("d"))
    steady_s: "array[float]" = field(default_factory=lambda: array("d"))
    peak: Peak = field(default_factory=Peak)
    last: Step | None = None
    pairing: ShortStepPairs = field(default_factory=ShortStepPairs)

    def add(self, readings: Iterable[Reading]) -> None:
        """Records settings, peaks and steps. Warm-up and skipped steps stay out of `steady_s`."""
        for reading in readings:
            if isinstance(reading, Peak):
                self.peak = self.peak.highest(reading)
            elif isinstance(reading, Fact):
                previous = self.facts.get(reading.column, reading.value)
                if reading.column == "gbs" and previous != reading.value:
                    del self.steady_s[:]  # the batch is ramping up, and only the last one counts
                self.facts[reading.column] = reading.value
            elif isinstance(reading, Step):
                if self.last and self.last.number == reading.number:  # printed twice
                    continue
                self.steps_s.append(reading.step_s)
                if reading.is_applied and self.last and reading.number > _WARM_UP:
                    timed = reading.micro_batches, reading.step_s
                    self.steady_s.extend(self.pairing.whole_s(*timed, self._micro_batches))
                self.last = reading

    @property
    def step_s(self) -> float | None:
        """The median steady step in seconds, or else the last if it was whole and applied."""
        if self.steady_s:
            return statistics.median(self.steady_s)
        last = self.last
        return last.step_s if last and last.is_applied and not self.is_short else None

    @property
    def is_short(self) -> bool:
        """True if the last step ran only some of a whole step's micro-batches."""
        return self.last is not None and self.last.micro_batches not in (None, self._micro_batches)

    @property
    def _micro_batches(self) -> int:
        """The number of micro-batches in a whole step."""
        match [self.facts.get(name) for name in ("gbs", "dp", "mbs")]:
            case [int(gbs), int(dp), int(mbs)] if dp * mbs:
                return gbs // (dp * mbs)
        return (self.last and self.last.micro_batches) or 1


def read_run(lines: Iterable[str], step_time: str | None = None) -> LoggedRun:
    """Reads a log in every known format, and keeps the first with steps, or else with settings.

    DeepSpeed's own lines supply any settings and peak memory that the chosen format lacks.
    A pattern `step_time` comes before the known formats.
    """
    stated = {"": partial(PatternLog, step_time)} if step_time else {}
    readers = {name: (make(), _Tally()) for name, make in (stated | FORMATS).items()}
    classifier, has_deepspeed = Classifier(), False
    for line in lines:
        classifier.feed(0, line)
        has_deepspeed = has_deepspeed or any(marker in line for marker in _DEEPSPEED_MARKERS)
        for reader, tally in readers.values():
            tally.add(reader.read(line))
    for reader, tally in readers.values():
        tally.add(reader.finish())
    tallies = {name: tally for name, (_, tally) in readers.items()}
    stepping = [name for name, tally in tallies.items() if tally.steps_s]
    name = next(iter(stepping or [name for name in tallies if tallies[name].facts]), None)
    chosen, deepspeed = tallies[name] if name is not None else _Tally(), tallies["deepspeed"]
    return LoggedRun(
        framework="megatron-deepspeed" if name == "megatron-lm" and has_deepspeed else name or None,
        facts=deepspeed.facts | chosen.facts,
        steps_s=chosen.steps_s.tolist(),
        steady_s=chosen.steady_s.tolist(),
        step_s=chosen.step_s,
        peak=deepspeed.peak if chosen.peak == Peak() else chosen.peak,
        failure=classifier.root_cause,
        is_extrapolated=chosen.is_short,
    )
