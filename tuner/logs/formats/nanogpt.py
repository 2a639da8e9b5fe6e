"""nanoGPT, and litgpt, which grew from it.

Both print the time of an "iter". In nanoGPT that is an optimizer step. In litgpt it is one
micro-batch, and only the iterations marked `(step)` run the optimizer.
"""

import math
import re
from collections.abc import Iterator

from tuner.logs.readings import WHOLE, Reader, Reading, Step

_MS = r"(\d{1,9}(?:\.\d+)?) ?ms"
# The second form is that of build-nanogpt and nanochat.
_NANOGPT = re.compile(
    rf"iter ({WHOLE}): loss \S+, time {_MS}"
    rf"|step +({WHOLE})[^|]{{0,30}}\| loss: .{{1,100}}?\| dt: +{_MS}"
)
_LITGPT = re.compile(
    rf"iter ({WHOLE})(?: \|)? step ({WHOLE})\b.{{1,100}}?iter time: {_MS}( \([\w.]*step\))?"
)


class NanoGptLog(Reader):
    """Reads nanoGPT's iterations, which count from 0."""

    cues = (": loss ", "| dt: ")

    def read(self, line: str) -> Iterator[Reading]:
        for match in _NANOGPT.finditer(line):
            index, milliseconds = filter(None, match.groups())
            if float(milliseconds):
                yield Step(int(index) + 1, float(milliseconds) / 1000)


class LitGptLog(Reader):
    """Reads litgpt's iterations, and adds up those of an optimizer step.

    The iterations that were not printed are taken to be like those that were.
    """

    cues = ("iter time: ",)

    def __init__(self) -> None:
        self._count, self._sum_s = 0, 0.0  # of the iterations printed since the last step
        self._accumulating_s: float | None = None  # their mean, when there last were any
        self._unmarked: Step | None = None  # stands in if no line runs the optimizer
        self._has_steps = False

    def read(self, line: str) -> Iterator[Reading]:
        for iteration, step, milliseconds, is_marked in _LITGPT.findall(line):
            done, number, seconds = int(iteration), int(step), float(milliseconds) / 1000
            if not seconds:
                continue
            if not is_marked:
                self._count, self._sum_s = self._count + 1, self._sum_s + seconds
                self._accumulating_s = self._sum_s / self._count
                # Early in a run, several numbers of iterations a step fit the two counts.
                if number and (each := done // number) == done // (number + 1) + 1:
                    self._unmarked = Step(number, each * self._accumulating_s)
            elif number:
                others = max(0, math.ceil(done / number) - 1)  # old releases count from 0
                yield Step(number, seconds + others * (self._accumulating_s or seconds))
                self._count, self._sum_s, self._has_steps = 0, 0.0, True

    def finish(self) -> Iterator[Reading]:
        if self._unmarked and not self._has_steps:
            yield self._unmarked
