"""Megatron-LM and its forks, among them Megatron-DeepSpeed, BigScience's and ALCF's."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache

from tuner.logs.formats.declared import Figures, Format, Line, Total
from tuner.logs.readings import NUMBER, WHOLE, Fact, Reading, Step, resolution_of

_ITERATION = re.compile(rf"iteration(?<!\witeration)[ =]\s*({WHOLE})\s*/\s*\d+\s*\|")
_FIELD = re.compile(
    rf"\| *+((?:elapsed|global|consumed|number|lm|grad)[^|:=]*+)[:=] *+({NUMBER})", re.I
)
_COUNTS = {
    "num_layers": "layers",
    "hidden_size": "hidden",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "ffn_hidden_size": "ffn",
    "seq_length": "seq",
    "micro_batch_size": "mbs",
    "context_parallel_size": "cp",
    "virtual_pipeline_model_parallel_size": "interleave",
}


class MegatronLog(Format):
    """Reads Megatron's iteration lines, its memory reports and its list of arguments."""

    lines = (
        Line(r"memory \((?P<unit>MB)\) \|", alloc="max allocated", reserved="max reserved"),
        Line(
            "using world size:",
            gpus="world size",
            dp="data parallel size",
            mp="(?:None)?tensor model parallel size",
            pp="pipeline model parallel size",
        ),
        Line(r"(?P<started>)\[before the start of training step\]"),
        Line(r"\b(?P<argument>\w{1,60}) \.\.\.* (?P<value>\w{1,18})\s*$"),
    )

    def __init__(self) -> None:
        super().__init__()
        self._samples = Total(value=math.nan)
        self.cues += ("per iteration", "per_iteration")

    def read(self, line: str) -> Iterator[Reading]:
        """Iterations are parsed in one pass, as a `Line` is too slow for a log of millions."""
        if "iteration" in line:
            _, *parts = _ITERATION.split(line)
            for number, record in zip(parts[::2], parts[1::2], strict=True):
                yield from self._step(int(number), record)
        yield from super().read(line)

    def readings(self, said: Figures) -> Iterator[Reading]:
        name, value = said.get("argument", ""), said.get("value")
        if name in _COUNTS and isinstance(value, float):
            said[_COUNTS[name]] = value
        elif name in ("fp16", "bf16") and value == "True":
            said["precision"] = name
        elif name == "sequence_parallel":
            said[name] = value == "True"
        elif name == "recompute_granularity" and value in ("full", "selective"):
            said["recompute"] = value
        elif (name, value) == ("checkpoint_activations", "True"):
            said["recompute"] = "full"
        return super().readings(said)

    def _step(self, number: int, record: str) -> Iterator[Reading]:
        """Yields the global batch and step `number`, from the text after `iteration N/M |`.

        A batch that is not printed comes from the rise in consumed samples since the last report.
        """
        fields = {_plain(name): text for name, text in reversed(_FIELD.findall(f"|{record}"))}
        per_second = 1000 if "elapsed time per iteration ms" in fields else 1
        time = fields.get(f"elapsed time per iteration {'s' if per_second == 1 else 'ms'}", "0")
        if not 0 < (step_s := float(time) / per_second) < math.inf:
            return
        consumed = self._samples.rise(number, float(fields.get("consumed samples", "nan")))
        if 1 <= (gbs := float(fields.get("global batch size", 0)) or consumed or 0) < math.inf:
            yield Fact("gbs", round(gbs))
        # Megatron omits a loss that is not finite, and counts it as a NaN iteration.
        loss = "nan" if float(fields.get("number of nan iterations", 0)) else fields.get("lm loss")
        norm = fields.get("grad norm")
        yield Step(
            number,
            step_s,
            float(loss) if loss else None,
            is_applied=not float(fields.get("number of skipped iterations", 0)),
            grad_norm=float(norm) if norm else None,
            resolution_s=resolution_of(time) / per_second,
        )


@lru_cache(maxsize=256)
def _plain(name: str) -> str:
    """Returns a field's words alone, as forks write both `iteration (ms)` and `iteration_ms`."""
    return " ".join(re.findall("[a-z0-9]+", name.lower()))
