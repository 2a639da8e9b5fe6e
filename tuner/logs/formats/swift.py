"""ms-swift's Megatron back end. It prints the mean step time since training began."""

import re
from collections.abc import Iterator

from tuner.logs.readings import WHOLE, Peak, Reader, Reading, Step, number_after, positive_after

_ITERATION = re.compile(rf"'iteration': '({WHOLE})/")


class SwiftMegatronLog(Reader):
    """Reads its records, and takes a step's time from the change in their running mean."""

    def __init__(self) -> None:
        self._number, self._elapsed_s = 0, 0.0

    def read(self, line: str) -> Iterator[Reading]:
        match, mean_s = _ITERATION.search(line), positive_after(r"train speed\(s/it\)", line)
        if not (match and mean_s) or (number := int(match[1])) <= self._number:
            return
        if gib := positive_after(r"memory\(GiB\)", line):
            yield Peak(reserved_mib=gib * 1024)
        step_s = (mean_s * number - self._elapsed_s) / (number - self._number)
        self._number, self._elapsed_s = number, mean_s * number
        if step_s > 0:
            loss, norm = number_after("loss", line), number_after("grad norm", line)
            yield Step(number, step_s, loss, grad_norm=norm)
