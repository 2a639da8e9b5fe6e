"""nanotron, whose figures have three digits and a suffix."""

import re
from collections.abc import Iterator

from tuner.logs.readings import (
    WHOLE,
    Fact,
    Peak,
    Reader,
    Reading,
    Step,
    number_after,
    positive_after,
)

_ITERATION = re.compile(rf"\biteration: ({WHOLE}) / \d+ \|")
_MEMORY = re.compile(r"Peak allocated:? (\d+(?:\.\d+)?)MiB\. Peak reserved: (\d+(?:\.\d+)?)MiB")


class NanotronLog(Reader):
    """Reads nanotron's iteration lines and memory reports."""

    cues = ("Peak allocated", "time_per_iteration_ms")

    def read(self, line: str) -> Iterator[Reading]:
        if "Peak allocated" in line:
            for allocated, reserved in _MEMORY.findall(line):
                yield Peak(float(allocated), float(reserved))
        if "iteration: " not in line:
            return
        _, *parts = _ITERATION.split(line)
        for number, record in zip(parts[::2], parts[1::2], strict=True):
            milliseconds = positive_after("(?:elapsed_)?time_per_iteration_ms", record)
            if milliseconds is None:
                continue
            batch = positive_after("global_batch_size", record)
            rate = positive_after("tokens_per_sec", record)
            # Later releases count the batch in tokens, which gives no number of sequences.
            if batch and rate and batch < rate * milliseconds / 1000 / 2:
                yield Fact("gbs", round(batch))
            yield Step(int(number), milliseconds / 1000, number_after("lm_loss", record))
