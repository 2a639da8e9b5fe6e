"""torchtitan. It prints no step time, so that comes from the lines' time stamps."""

import math
import re
from collections.abc import Iterator

from tuner.logs.formats.declared import AMOUNT, Figures, Format, Line, Total
from tuner.logs.readings import NUMBER, WHOLE, Reading, stamp_s

_DEGREES = ("dp_replicate", "dp_shard", "tp", "pp", "cp")


class TorchtitanLog(Format):
    """Reads torchtitan's step lines, batch size and device mesh."""

    lines = (
        # The probe prints this before each step of a short trial.
        Line('"short_step", ', short="step", count="micro_batches", mbs="mbs"),
        Line(rf"Training starts at step (?P<started>{WHOLE})"),
        Line(
            rf"Trainer is initialized with.*global batch size (?P<gbs>{WHOLE}),"
            rf".*sequence length (?P<seq>{WHOLE})"
        ),
        Line(rf"(?P<tokens>{WHOLE}) tokens per train step,.*context length (?P<seq>{WHOLE})"),
        Line(r"Building device mesh with parallelism(?P<mesh>.*)"),
        Line(r"Building \d-D device mesh with (?P<names>\[[\w', ]*\]), (?P<sizes>\[[\d, ]*\])"),
        Line(
            rf"(?<!validate )\bstep: +(?P<step>{WHOLE}) +loss: +(?P<loss>{NUMBER}) "
            rf".{{0,80}}?memory: +-?(?P<reserved>{AMOUNT})(?P<unit>GiB)",
            grad_norm="grad_norm",
        ),
    )

    def __init__(self) -> None:
        super().__init__()
        self._clock = Total(-1, math.nan)
        self._micro_batches: dict[float, int] = {}  # by step, in a short trial

    def readings(self, said: Figures) -> Iterator[Reading]:
        at_s = stamp_s(said["before"])
        match said:
            case {"short": step, "count": count} if math.isfinite(count):
                self._micro_batches[step] = int(count)
            case {"started": step} if at_s:
                self._clock = Total(step - 1, at_s)
            case {"tokens": tokens, "seq": seq} if seq:
                said["gbs"] = tokens // seq
            case {"mesh": mesh}:
                said = _sizes(dict(re.findall(rf"(\w+)[:=] ?({WHOLE})", mesh)))
            case {"names": names, "sizes": sizes}:
                pairs = zip(re.findall(r"\w+", names), re.findall(WHOLE, sizes), strict=False)
                said = _sizes(dict(pairs))
            case {"step": step} if at_s and step > self._clock.steps:  # every rank prints each step
                said["s"] = round(self._clock.rise(step, at_s) or 0, 6)
                said["micro_batches"] = self._micro_batches.get(step)
                if said["loss"] < 0:  # only the last stage has a loss
                    del said["loss"]
        return super().readings(said)


def _sizes(mesh: dict[str, str]) -> Figures:
    """Returns the parallel sizes and the GPU count. dp is replicas x shards, as in HSDP."""
    replicas, shards, mp, pp, cp = (int(mesh.get(name, 1)) or 1 for name in _DEGREES)
    dp = replicas * shards
    return {"dp": dp, "mp": mp, "pp": pp, "cp": cp, "gpus": dp * mp * pp * cp}
