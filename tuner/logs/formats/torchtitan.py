"""torchtitan. It prints no step time, so that comes from the lines' time stamps."""

import re
from collections.abc import Iterator

from tuner.logs.readings import (
    NUMBER,
    WHOLE,
    Fact,
    Peak,
    Reader,
    Reading,
    Started,
    Step,
    number_after,
    positive_after,
    stamp_s,
)

_STEP = re.compile(
    rf"(?<!validate )\bstep: +({WHOLE}) +loss: +({NUMBER}) .{{0,80}}?memory: +-?(\d+(?:\.\d+)?)GiB"
)
_START = re.compile(rf"Training starts at step ({WHOLE})")
_BATCH = re.compile(rf"global batch size ({WHOLE}),.*sequence length ({WHOLE})")
_TOKENS = re.compile(rf"({WHOLE}) tokens per train step,.*context length ([1-9]\d{{0,9}})")
_OLD_MESH = re.compile(
    r"Building \d-D device mesh with \[([\w', ]*)\], \[(\d{1,6}(?:, \d{1,6})*)\]"
)
# The probe prints it before each step of a short trial.
_SHORT = re.compile(
    rf'"short_step", "step": ({WHOLE}), "micro_batches": ({WHOLE}), "mbs": ({WHOLE})'
)
_DEGREES = ("dp_replicate", "dp_shard", "tp", "pp", "cp")


class TorchtitanLog(Reader):
    """Reads torchtitan's step lines, batch size and device mesh."""

    cues = ("memory: ", "short_step", "Training starts", "Trainer is initialized", "device mesh")

    def __init__(self) -> None:
        self._last: tuple[int, float] | None = None  # the last step, and its time stamp in seconds
        self._micro_batches: dict[int, int] = {}  # by step, in a short trial

    def read(self, line: str) -> Iterator[Reading]:
        if "step" in line:
            if short := _SHORT.search(line):
                self._micro_batches[int(short[1])] = int(short[2])
                yield Fact("mbs", int(short[3]))
            start = 0
            for match in _STEP.finditer(line):
                yield Peak(reserved_mib=float(match[3]) * 1024)
                yield from self._step(match, line[start : match.start()])
                start = match.end()
            if (begun := _START.search(line)) and (at_s := stamp_s(line)):
                self._last = int(begun[1]) - 1, at_s
                yield Started()
        if "Trainer is initialized with" in line:
            if batch := _BATCH.search(line):
                yield from (Fact("gbs", int(batch[1])), Fact("seq", int(batch[2])))
            elif batch := _TOKENS.search(line):
                yield from (Fact("gbs", int(batch[1]) // int(batch[2])), Fact("seq", int(batch[2])))
        elif "Building device mesh with parallelism" in line:
            yield from _sizes(*(int(positive_after(name, line) or 1) for name in _DEGREES))
        elif mesh := _OLD_MESH.search(line):
            sizes = dict(
                zip(re.findall(r"\w+", mesh[1]), map(int, mesh[2].split(",")), strict=False)
            )
            yield from _sizes(*(sizes.get(name, 1) for name in _DEGREES))

    def _step(self, match: re.Match[str], prefix: str) -> Iterator[Step]:
        """Yields the step in a match of `_STEP`, timed from the last step's time stamp to its own.

        Its own stamp is in `prefix`, the text before the match.
        """
        number, loss, norm = int(match[1]), float(match[2]), number_after("grad_norm", match[0])
        at_s, last = stamp_s(prefix), self._last
        if at_s is None or (last and number <= last[0]):  # every rank prints each step
            return
        self._last = number, at_s
        if last and at_s > last[1]:
            step_s = round((at_s - last[1]) / (number - last[0]), 6)
            # Only the last stage has a loss.
            own, count = None if loss < 0 else loss, self._micro_batches.get(number)
            yield Step(number, step_s, own, micro_batches=count, grad_norm=norm)


def _sizes(replicas: int, shards: int, mp: int, pp: int, cp: int) -> Iterator[Fact]:
    """Returns the parallel sizes and the GPU count. dp is `replicas` x `shards`, as in HSDP."""
    dp = replicas * shards
    sizes = {"dp": dp, "mp": mp, "pp": pp, "cp": cp, "gpus": dp * mp * pp * cp}
    return (Fact(column, size) for column, size in sizes.items())
