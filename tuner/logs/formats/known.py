"""Every format of log that is known."""

from collections.abc import Callable, Iterator
from functools import partial

from tuner.logs.formats.declared import AMOUNT, Format, Line
from tuner.logs.formats.deepspeed import DeepSpeedLog
from tuner.logs.formats.huggingface import HuggingFaceLog
from tuner.logs.formats.megatron import MegatronLog
from tuner.logs.formats.others import LibaiLog, LitGptLog, NanotronLog, NemoLog, OneFlowLog
from tuner.logs.formats.torchtitan import TorchtitanLog
from tuner.logs.own import OwnLog
from tuner.logs.readings import WHOLE, Reader, Reading, Step
from tuner.logs.trainer_run import TrainerRunLog

_INDEX, _S, _MS = rf"(?P<index>{WHOLE})", rf"(?P<s>{AMOUNT})", rf"(?P<ms>{AMOUNT}) ?ms"
# Bridge's first rank prints these, and its last rank prints Megatron's iterations.
_BRIDGE = (
    Line(rf"Step Time ?: {_S}s GPU utilization"),
    Line(
        r"memory \(GB\) \|(?=.*?(?P<unit>gigabytes))",
        alloc="mem max allocated gigabytes",
        reserved="mem max reserved gigabytes",
    ),
)
_NANOGPT = (
    Line(rf"iter {_INDEX}: loss \S+, time {_MS}"),
    Line(rf"step +{_INDEX}[^|]{{0,30}}\| loss: .{{1,100}}?\| dt: +{_MS}"),  # also nanochat's
)
_VERL = Line(rf"\bstep:(?P<step>{WHOLE}) - .*?timing_s/step:{_S}")
_TIMM = Line(rf"\bTrain: \d+ \[ *{_INDEX}/\d+ .{{0,80}}?Time: {_S}s,")
_OLMO_CORE = Line(rf"throughput/device/BPS=(?P<per_s>{AMOUNT})")

# If a log matches several formats the first wins: a trainer knows more than the library below it.
FORMATS: dict[str, Callable[[], Reader]] = {
    "trials": OwnLog,
    "megatron-lm": MegatronLog,
    "megatron-bridge": partial(Format, *_BRIDGE),
    "torchtitan": TorchtitanLog,
    "nanotron": NanotronLog,
    "libai": LibaiLog,
    "oneflow": OneFlowLog,
    "nemo": NemoLog,
    "litgpt": LitGptLog,
    "nanogpt": partial(Format, *_NANOGPT),
    "verl": partial(Format, _VERL),
    "timm": partial(Format, _TIMM),
    "olmo-core": partial(Format, _OLMO_CORE),
    "hf-trainer": TrainerRunLog,
    "deepspeed": DeepSpeedLog,
}
# A live log goes to the first format that speaks, so none is here that a script prints by the way.
_LIVE = (
    *(OwnLog, MegatronLog, TorchtitanLog, NanotronLog),
    *(LibaiLog, OneFlowLog, HuggingFaceLog, DeepSpeedLog),
)


class AnyLog(Reader):
    """Reads a live log of unknown format, and keeps to the first format that yields a step."""

    def __init__(self) -> None:
        self._readers = [make() for make in _LIVE]

    def read(self, line: str) -> Iterator[Reading]:
        """Tries each format on the line. Once one yields a step, the others are dropped."""
        for reader in self._readers:
            readings = list(reader.read(line))
            yield from readings
            if any(isinstance(reading, Step) for reading in readings):
                self._readers = [reader]
                return
