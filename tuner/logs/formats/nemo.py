"""NeMo. Version 1 times its steps in Lightning's bar, and version 2 in lines of its own too."""

import math
import re
from collections.abc import Iterator

from tuner.logs.readings import NUMBER, WHOLE, Fact, Reader, Reading, Step

# Either `iteration 7/99 |`, which counts from 0, or a bar's `| 8/100 [`; and then the figures.
_RECORD = re.compile(
    rf"(?:iteration ({WHOLE})/-?\d+ \||\| *({WHOLE})/[\d?]+ \[)"
    rf"([^\]]{{0,1000}}?train_step_timing(?: in s)?[:=] ?({NUMBER}))"
)
_BATCH = re.compile(r"global_batch_size[:=] ?([1-9]\d{0,8})(?:\.0+)?(?![\d.e])")  # not if rounded


class NemoLog(Reader):
    """Reads `train_step_timing`. A step is held back, as a bar first shows the last one's time."""

    cues = ("train_step_timing",)

    def __init__(self) -> None:
        self._held: Step | None = None

    def read(self, line: str) -> Iterator[Reading]:
        if "train_step_timing" not in line:
            return
        for index, count, figures, seconds in _RECORD.findall(line):
            number = int(index) + 1 if index else int(count)
            if self._held and self._held.number != number:
                yield from self.finish()
            if batch := _BATCH.search(figures):
                yield Fact("gbs", int(batch[1]))
            if 0 < float(seconds) < math.inf:
                self._held = Step(number, float(seconds))

    def finish(self) -> Iterator[Reading]:
        held, self._held = self._held, None
        if held:
            yield held
