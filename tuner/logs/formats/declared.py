"""A log format as a declaration of its lines, and the one reader of such declarations.

A line's figures have names. `Format` knows those below, and a subclass may derive them from others.

| Name | Holds |
|---|---|
| `step`, `index` | A step's number, counted from 1 or from 0. Without either, steps are counted. |
| `s`, `ms`, `per_s` | Its time, or the steps in a second. |
| `loss`, `grad_norm`, `skipped`, `micro_batches` | The rest of the step. |
| `alloc`, `reserved`, `unit` | Peak memory, and its unit. |
| `gbs`, or any other column of a table | That setting. |
| `started` | Nothing. Start-up is over. |
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from tuner.logs.errors.keywords import keywords_of
from tuner.logs.readings import NUMBER, Fact, Peak, Reader, Reading, Started, Step, number_after
from tuner.tables.rows import Run

Figures = dict[str, Any]  # by name: a float, or else the text as it was printed
AMOUNT = r"\d{1,12}(?:\.\d+)?"

_NUMBER = re.compile(NUMBER)
_MIB_IN = {"MiB": 1, "MB": 1, "GiB": 1024, "GB": 1024, "gigabytes": 1e9 / 2**20}
_COLUMNS = frozenset(Run.model_fields)


class Line:
    """One kind of line. Its figures are the pattern's named groups, and the numbers after `labels`.

    Lines may be glued together, so labels are looked for from one match to the next. The figure
    `before` is the text ahead of the match, which may have a time stamp.
    """

    def __init__(self, pattern: str, **labels: str) -> None:
        (self.cue,), self._pattern = keywords_of(pattern), re.compile(pattern)
        self._labels = labels

    def records_in(self, text: str) -> Iterator[Figures]:
        """Yields the figures of each match."""
        matches = list(self._pattern.finditer(text))
        for match, following in zip_longest(matches, matches[1:]):
            record = text[match.start() : following and following.start()]
            found: Figures = {n: number_after(label, record) for n, label in self._labels.items()}
            for name, group in match.groupdict().items():
                found[name] = float(group) if group and _NUMBER.fullmatch(group) else group
            found["before"] = text[: match.start()]
            yield {name: figure for name, figure in found.items() if figure is not None}


class Format(Reader):
    """Reads a log by its kinds of line, which are given to it or declared by a subclass."""

    lines: tuple[Line, ...] = ()

    def __init__(self, *lines: Line) -> None:
        self._steps = 0
        self.expect(*lines)

    def expect(self, *lines: Line) -> None:
        """Reads these kinds of line too, from now on."""
        self.lines += lines
        self.cues = tuple(each.cue for each in self.lines)

    def read(self, line: str) -> Iterator[Reading]:
        for kind in self.lines:
            if kind.cue in line:  # many times faster than the pattern
                for said in kind.records_in(line):
                    yield from self.readings(said)

    def readings(self, said: Figures) -> Iterator[Reading]:
        """Yields what one record's figures state. Sizes and times count if finite and above 0."""
        if "started" in said:
            yield Started()
        for column in filter(_COLUMNS.__contains__, said):
            if not isinstance(value := said[column], float):
                yield Fact(column, value)
            elif positive(value):
                yield Fact(column, max(1, round(value)))
        if "alloc" in said or "reserved" in said:
            mib = _MIB_IN[said["unit"]]
            yield Peak(*(positive(said.get(kind, 0) * mib) for kind in ("alloc", "reserved")))
        seconds = said.get("s") or said.get("ms", 0) / 1000 or 1 / (said.get("per_s") or math.inf)
        if step_s := positive(seconds):
            self._steps += 1
            yield Step(
                int(said.get("step", said.get("index", self._steps - 1) + 1)),
                step_s,
                said.get("loss"),
                is_applied=not said.get("skipped"),
                micro_batches=said.get("micro_batches"),
                grad_norm=said.get("grad_norm"),
            )


def positive(figure: float | None) -> float | None:
    """Returns the figure if it is finite and above 0, and else None."""
    return figure if figure and 0 < figure < math.inf else None


@dataclass
class Total:
    """A total that grows with the steps: a clock, the samples, or a mean times its count."""

    steps: float = 0
    value: float = 0  # NaN if it is not known

    def rise(self, steps: float, value: float) -> float | None:
        """Takes the next report. Returns the rise in a step since the last one, if both grew."""
        more_steps, more = steps - self.steps, value - self.value
        self.steps, self.value = steps, value
        return more / more_steps if more_steps > 0 and more > 0 else None
