"""ms-swift's Megatron back end. It prints the mean step time since training began."""

from collections.abc import Iterator

from tuner.logs.formats.declared import Figures, Format, Line, Total, positive
from tuner.logs.readings import WHOLE, Reading

_RECORD = Line(
    rf"^.*?'iteration': '(?P<step>{WHOLE})/",
    mean_s=r"train speed\(s/it\)",
    reserved=r"memory\(GiB\)",
    loss="loss",
    grad_norm="grad norm",
)


class SwiftMegatronLog(Format):
    """Reads its records, and takes a step's time from the change in their running mean."""

    def __init__(self) -> None:
        super().__init__(_RECORD)
        self._clock = Total()

    def readings(self, said: Figures) -> Iterator[Reading]:
        if (mean_s := positive(said.get("mean_s"))) and (step := said["step"]) > self._clock.steps:
            said |= {"s": self._clock.rise(step, step * mean_s), "unit": "GiB"}
            yield from super().readings(said)
