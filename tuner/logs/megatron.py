"""Megatron-LM and its forks, among them Megatron-DeepSpeed, BigScience's and ALCF's."""

import math
import re
from collections.abc import Iterator

from tuner.logs.readings import (
    WHOLE,
    Fact,
    Peak,
    Reader,
    Reading,
    Started,
    Step,
    number_after,
    positive_after,
    resolution_after,
)

_ITERATION = re.compile(rf"\biteration[ =]\s*({WHOLE})\s*/\s*\d+\s*\|")
_ARGUMENT = re.compile(r"(\w{1,60}) \.{2,} (\w{1,18})\s*$")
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

    def __init__(self) -> None:
        self._consumed: tuple[int, float] | None = None  # the last step, and samples up to it

    def read(self, line: str) -> Iterator[Reading]:
        if "iteration" in line:
            _, *parts = _ITERATION.split(line)
            for number, record in zip(parts[::2], parts[1::2], strict=True):
                yield from self._step(int(number), record)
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
        name = "elapsed time per iteration"
        milliseconds = positive_after(rf"{name} \(?ms\)?", record)
        step_s = milliseconds / 1000 if milliseconds else positive_after(rf"{name} \(?s\)?", record)
        if step_s is None:
            return
        gbs = positive_after("global batch size", record)
        consumed = positive_after("consumed samples", record)
        if gbs is None and consumed and self._consumed and number > self._consumed[0]:
            gbs = (consumed - self._consumed[1]) / (number - self._consumed[0])
        self._consumed = (number, consumed) if consumed else None
        if gbs and gbs >= 1:
            yield Fact("gbs", round(gbs))
        # Megatron omits a loss that is not finite, and counts it as a NaN iteration.
        has_nan = number_after("number of nan iterations", record)
        yield Step(
            number,
            step_s,
            math.nan if has_nan else number_after("lm loss", record),
            is_applied=not number_after("number of skipped iterations", record),
            grad_norm=number_after("grad norm", record),
            resolution_s=resolution_after(rf"{name} \(?ms\)?", record) / 1000
            or resolution_after(rf"{name} \(?s\)?", record),
        )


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
