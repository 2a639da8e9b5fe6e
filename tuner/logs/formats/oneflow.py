"""LiBai, and the GPT of OneFlow-Benchmark."""

import re
from collections.abc import Iterator

from tuner.logs.readings import (
    NUMBER,
    WHOLE,
    Fact,
    Peak,
    Reader,
    Reading,
    Step,
    number_after,
    positive_after,
)

_LIBAI = re.compile(rf"\biteration: ({WHOLE})/\d+ +(?=consumed[ _]samples)")
_UNTIMED_STEPS = 2  # LiBai's mean starts with its third step
_RESOLUTION_S = 1e-4
_CELLS = (WHOLE, r"\d+", WHOLE, NUMBER, NUMBER, NUMBER)
_ROW = re.compile(r"\| *" + r" *\| *".join(f"({cell})" for cell in _CELLS) + r" *\|")
_NAMES = ("(?:step|batches)", "micro_batches", "samples", "throughput", "latency", "loss")
_PAIRS = re.compile(",".join(f"{name}=({cell})" for name, cell in zip(_NAMES, _CELLS, strict=True)))
_DEVICE_MEMORY = re.compile(rf"\b\d+ %, ({WHOLE}) MiB")


class LibaiLog(Reader):
    """Reads LiBai's iteration lines, which give the mean step time of the run so far."""

    cues = ("iteration: ", " %, ")

    def __init__(self) -> None:
        self._last: tuple[int, float] | None = None  # timed steps, and their mean

    def read(self, line: str) -> Iterator[Reading]:
        yield from _device_memory(line)
        if "iteration: " not in line:
            return
        _, *parts = _LIBAI.split(line)
        for index, record in zip(parts[::2], parts[1::2], strict=True):
            if mean_s := positive_after("time", record):
                steps = int(index) + 1
                if consumed := positive_after("consumed samples", record):
                    yield Fact("gbs", max(1, round(consumed / steps)))
                step_s = self._since_last(steps - _UNTIMED_STEPS, mean_s)
                yield Step(int(index), step_s, number_after("total_loss", record))

    def _since_last(self, timed: int, mean_s: float) -> float:
        """Derives seconds per step since the last report, from its running mean and this one.

        `mean_s` is the mean over the `timed` steps so far. Late in a run its rounding hides the
        latest steps, so the mean itself is returned.
        """
        last, self._last = self._last, (timed, mean_s)
        if last is None or not 0 < last[0] < timed:
            return mean_s
        step_s = (timed * mean_s - last[0] * last[1]) / (timed - last[0])
        return step_s if _RESOLUTION_S * timed / (timed - last[0]) < 0.02 * step_s else mean_s


class OneFlowLog(Reader):
    """Reads the steps of OneFlow-Benchmark's GPT, as table rows or as name=value pairs."""

    cues: tuple[str, ...] = ("latency=", "| micro_batches", " %, ")

    def __init__(self) -> None:
        self._has_heading = False

    def read(self, line: str) -> Iterator[Reading]:
        yield from _device_memory(line)
        rows = _PAIRS.findall(line) if "latency=" in line else []
        if self._has_heading and "|" in line:
            rows += _ROW.findall(line)
        if "| micro_batches" in line:
            self._has_heading, self.cues = True, Reader.cues
        for number, _, samples, _, latency_s, loss in rows:
            if int(number) and 0 < float(latency_s) < float("inf"):
                yield Fact("gbs", max(1, int(samples) // int(number)))
                yield Step(int(number), float(latency_s), float(loss))


def _device_memory(line: str) -> Iterator[Peak]:
    """Yields the memory use in nvidia-smi's lines, which includes the CUDA context."""
    if " MiB" in line:
        yield from (Peak(reserved_mib=float(used)) for used in _DEVICE_MEMORY.findall(line))
