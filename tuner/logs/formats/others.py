"""The trainers that have no adapter, and whose step times need arithmetic or a later line."""

import math
from collections.abc import Iterator

from tuner.logs.formats.declared import AMOUNT, Figures, Format, Line, Total, positive
from tuner.logs.readings import NUMBER, WHOLE, Reading, Step

# nvidia-smi's figure, which includes the CUDA context.
_DEVICE_MEMORY = Line(rf"\b\d+ %, (?P<reserved>{WHOLE}) (?P<unit>MiB)")
_CELLS = (
    rf"(?P<step>{WHOLE})",
    WHOLE,
    rf"(?P<samples>{WHOLE})",
    NUMBER,
    rf"(?P<s>{NUMBER})",
    rf"(?P<loss>{NUMBER})",
)
_ONEFLOW_PAIRS = "(?:step|batches)={},micro_batches={},samples={},throughput={},latency={},loss={}"
_ONEFLOW_ROW = Line(r"\| *" + r" *\| *".join(_CELLS) + r" *\|")
_NEMO_FIGURES = rf"[^\]]{{0,1000}}?train_step_timing(?: in s)?[:=] ?(?P<s>{NUMBER})"


class NanotronLog(Format):
    """Reads nanotron's iteration lines, whose figures have three digits and a suffix."""

    lines = (
        Line(
            rf"Peak allocated:? (?P<alloc>{AMOUNT})MiB\. "
            rf"Peak reserved: (?P<reserved>{AMOUNT})(?P<unit>MiB)"
        ),
        Line(
            rf"\biteration: (?P<step>{WHOLE}) / \d+ \|",
            ms="(?:elapsed_)?time_per_iteration_ms",
            batch="global_batch_size",
            rate="tokens_per_sec",
            loss="lm_loss",
        ),
    )

    def readings(self, said: Figures) -> Iterator[Reading]:
        # Later releases count the batch in tokens, which gives no number of sequences.
        if said.get("batch", math.inf) < said.get("rate", 0) * said.get("ms", 0) / 1000 / 2:
            said["gbs"] = said["batch"]
        return super().readings(said)


class LibaiLog(Format):
    """Reads LiBai's iteration lines, which give the mean step time from its third step on."""

    lines = (
        _DEVICE_MEMORY,
        Line(
            rf"\biteration: (?P<step>{WHOLE})/\d+ +(?=consumed[ _]samples)",
            mean_s="time",
            samples="consumed samples",
            loss="total_loss",
        ),
    )

    def __init__(self) -> None:
        super().__init__()
        self._clock = Total()

    def readings(self, said: Figures) -> Iterator[Reading]:
        if mean_s := positive(said.get("mean_s")):
            before, timed = self._clock.steps, said["step"] - 1
            step_s = self._clock.rise(timed, timed * mean_s)
            # Late in a run, the mean's rounding to 0.1 ms hides the latest steps.
            is_clear = step_s and before > 0 and 1e-4 * timed / (timed - before) < 0.02 * step_s
            said["s"] = step_s if is_clear else mean_s
            said["gbs"] = said.get("samples", 0) / (said["step"] + 1)
        return super().readings(said)


class OneFlowLog(Format):
    """Reads the steps of OneFlow-Benchmark's GPT, as name=value pairs or as rows of a table."""

    lines = (
        _DEVICE_MEMORY,
        Line(_ONEFLOW_PAIRS.format(*_CELLS)),
        Line(r"(?P<heading>)\| micro_batches"),
    )

    def readings(self, said: Figures) -> Iterator[Reading]:
        if "heading" in said and _ONEFLOW_ROW not in self.lines:
            self.expect(_ONEFLOW_ROW)
        elif said.get("step"):
            said["gbs"] = said["samples"] // said["step"]
        return super().readings(said)


class NemoLog(Format):
    """Reads `train_step_timing`, in Lightning's bar and in the lines of NeMo 2."""

    lines = (
        Line(rf"iteration (?P<index>{WHOLE})/-?\d+ \|{_NEMO_FIGURES}"),
        Line(rf"\| *(?P<step>{WHOLE})/[\d?]+ \[{_NEMO_FIGURES}"),
        # Not a batch that the bar has rounded.
        Line(r"global_batch_size[:=] ?(?P<gbs>\d{1,9})(?:\.0+)?(?![\d.e])[^\]]*?train_step_timing"),
    )
    _held: Step | None = None

    def readings(self, said: Figures) -> Iterator[Reading]:
        """A step is held back, as a bar first shows the last one's time."""
        for reading in super().readings(said):
            if not isinstance(reading, Step):
                yield reading
                continue
            if self._held and self._held.number != reading.number:
                yield self._held
            self._held = reading

    def finish(self) -> list[Step]:
        return [self._held] if self._held else []


class LitGptLog(Format):
    """Reads litgpt's iterations, which are micro-batches, and adds up those of an optimizer step.

    Only those marked `(step)` run the optimizer. The ones that were not printed are taken to be
    like those that were.
    """

    lines = (
        Line(
            rf"iter (?P<done>{WHOLE})(?: \|)? step (?P<step>{WHOLE})\b.{{1,100}}?"
            rf"iter time: (?P<iteration_ms>{AMOUNT}) ?ms(?P<mark> \([\w.]*step\))?"
        ),
    )

    def __init__(self) -> None:
        super().__init__()
        self._count, self._sum_s = 0, 0.0  # of the iterations printed since the last step
        self._accumulating_s: float | None = None  # their mean, when there last were any
        self._unmarked: Figures = {}  # stands in if no line runs the optimizer

    def readings(self, said: Figures) -> Iterator[Reading]:
        done, step, seconds = said["done"], said["step"], said["iteration_ms"] / 1000
        if seconds and "mark" not in said:
            self._count, self._sum_s = self._count + 1, self._sum_s + seconds
            self._accumulating_s = self._sum_s / self._count
            # Early in a run, several numbers of iterations a step fit the two counts.
            if step and (each := done // step) == done // (step + 1) + 1:
                self._unmarked = {"step": step, "s": each * self._accumulating_s}
        elif seconds and step:
            others = max(0, math.ceil(done / step) - 1)  # old releases count from 0
            said["s"] = seconds + others * (self._accumulating_s or seconds)
            self._count, self._sum_s = 0, 0.0
            yield from super().readings(said)

    def finish(self) -> Iterator[Reading]:
        return super().readings({} if self._steps else self._unmarked)
