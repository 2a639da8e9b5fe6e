"""Every format of log that is known."""

from collections.abc import Callable, Iterator

from tuner.logs.formats.deepspeed import DeepSpeedLog
from tuner.logs.formats.huggingface import HuggingFaceLog
from tuner.logs.formats.megatron import BridgeLog, MegatronLog
from tuner.logs.formats.nanogpt import LitGptLog, NanoGptLog
from tuner.logs.formats.nanotron import NanotronLog
from tuner.logs.formats.nemo import NemoLog
from tuner.logs.formats.oneflow import LibaiLog, OneFlowLog
from tuner.logs.formats.torchtitan import TorchtitanLog
from tuner.logs.own import OwnLog
from tuner.logs.readings import Reader, Reading, Step
from tuner.logs.trainer_run import TrainerRunLog

# If a log matches several formats the first wins: a trainer knows more than the library below it.
FORMATS: dict[str, Callable[[], Reader]] = {
    "trials": OwnLog,
    "megatron-lm": MegatronLog,
    "megatron-bridge": BridgeLog,
    "torchtitan": TorchtitanLog,
    "nanotron": NanotronLog,
    "libai": LibaiLog,
    "oneflow": OneFlowLog,
    "nemo": NemoLog,
    "litgpt": LitGptLog,
    "nanogpt": NanoGptLog,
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
