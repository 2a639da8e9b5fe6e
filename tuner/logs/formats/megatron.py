"""Megatron-LM and its forks, among them Megatron-DeepSpeed, BigScience's and ALCF's."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache

from tuner.logs.readings import (
    NUMBER,
    WHOLE,
    Fact,
    Peak,
    Reader,
    Reading,
    Started,
    Step,
    positive_after,
    resolution_of,
)

_ITERATION = re.compile(rf"iteration(?<!\witeration)[ =]\s*({WHOLE})\s*/\s*\d+\s*\|")
_FIELD = re.compile(
    rf"\| *+((?:elapsed|global|consumed|number|lm|grad)[^|:=]*+)[:=] *+({NUMBER})", re.I
)
_ARGUMENT = re.compile(r"\b(\w{1,60}) \.{2,} (\w{1,18})\s*$")
_BRIDGE_STEP = re.compile(r"Step Time ?: (\d{1,9}\.\d+)s GPU utilization")
_PEAKS = ("allocated", "reserved")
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
_SIZES = {
    "world size": "gpus",
    "data parallel size": "dp",
    "(?:None)?tensor model parallel size": "mp",
    "pipeline model parallel size": "pp",
}


class MegatronLog(Reader):
    """Reads Megatron's iteration lines, its memory reports and its list of arguments."""

    cues = (
        "per iteration",
        "per_iteration",
        "memory (MB)",
        "using world size",
        "[before the",
        " ..",
    )

    def __init__(self) -> None:
        self._consumed: tuple[int, float] | None = None  # the last step, and samples up to it

    def read(self, line: str) -> Iterator[Reading]:
        if "iteration" in line:
            _, *parts = _ITERATION.split(line)
            for number, record in zip(parts[::2], parts[1::2], strict=True):
                yield from self._step(int(number), record)
        if "memory (MB) |" in line:
            for record in line.split("memory (MB) |")[1:]:
                allocated = positive_after("max allocated", record)
                yield Peak(allocated, positive_after("max reserved", record))
        if "using world size:" in line:
            for name, column in _SIZES.items():
                if size := positive_after(name, line):
                    yield Fact(column, int(size))
        elif "[before the start of training step]" in line:
            yield Started()
        elif " .." in line and (match := _ARGUMENT.search(line)):
            yield from _argument(*match.groups())

    def _step(self, number: int, record: str) -> Iterator[Reading]:
        """Yields the global batch and step `number`, from the text after `iteration N/M |`.

        A batch that is not printed comes from the rise in consumed samples since the last report.
        """
        fields = {_plain(name): text for name, text in reversed(_FIELD.findall(f"|{record}"))}
        per_second = 1000 if "elapsed time per iteration ms" in fields else 1
        time = fields.get(f"elapsed time per iteration {'s' if per_second == 1 else 'ms'}", "0")
        if not 0 < (step_s := float(time) / per_second) < math.inf:
            return
        gbs = float(fields.get("global batch size", 0))
        consumed = float(fields.get("consumed samples", 0))
        if not gbs and consumed and self._consumed and number > self._consumed[0]:
            gbs = (consumed - self._consumed[1]) / (number - self._consumed[0])
        self._consumed = (number, consumed) if consumed else None
        if 1 <= gbs < math.inf:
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


class BridgeLog(Reader):
    """Reads what Megatron Bridge adds. Its first rank prints these, and its last the iterations."""

    cues = ("Step Time", "-gigabytes")

    def __init__(self) -> None:
        self._steps = 0

    def read(self, line: str) -> Iterator[Reading]:
        for seconds in filter(None, map(float, _BRIDGE_STEP.findall(line))):
            self._steps += 1
            yield Step(self._steps, seconds)
        for record in line.split("memory (GB) |")[1:]:
            peaks = (positive_after(f"mem max {kind} gigabytes", record) for kind in _PEAKS)
            yield Peak(*(gigabytes and gigabytes * 1e9 / 2**20 for gigabytes in peaks))


@lru_cache(maxsize=256)
def _plain(name: str) -> str:
    """Returns a field's words alone, as forks write both `iteration (ms)` and `iteration_ms`."""
    return " ".join(re.findall("[a-z0-9]+", name.lower()))


def _argument(name: str, value: str) -> Iterator[Fact]:
    """Yields the setting in one line of Megatron's argument list, if it is one that we use."""
    if name in _COUNTS and value.isdecimal() and int(value):
        yield Fact(_COUNTS[name], int(value))
    elif name in ("fp16", "bf16") and value == "True":
        yield Fact("precision", name)
    elif name == "sequence_parallel":
        yield Fact(name, value == "True")
    elif name == "recompute_granularity" and value in ("full", "selective"):
        yield Fact("recompute", value)
    elif (name, value) == ("checkpoint_activations", "True"):
        yield Fact("recompute", "full")
