"""Hugging Face's Trainer. It prints a cumulative time, and only if it counts its tokens."""

import math
from collections.abc import Iterator

from tuner.logs.formats.declared import Figures, Format, Line, Total, positive
from tuner.logs.readings import WHOLE, Reading

TOTAL_BATCH = r"Total train batch size \(w\. parallel[^)]*\) = (?P<batch>\d[\d,]{0,12})"


class HuggingFaceLog(Format):
    """Reads Trainer's records. Step times come from its runtime, or else its progress bar."""

    lines = (
        Line(TOTAL_BATCH),
        Line(r"(?P<started>)\*{5} Running training"),
        Line("(?P<overflow>)OVERFLOW!"),
        # Only the training bar has no title, though it may have a rank's prefix.
        Line(
            r"(?:^\s*(?:\[\w+\]|\d+):|(?<![:\d ])) *\d+%\|[^|]*\| "
            rf"(?P<count>{WHOLE})/(?P<total>\d+) \[[\d:]+<[\d:]+, +"
            r"(?P<rate>\d+\.\d+)(?P<unit>s/it|it/s)"
        ),
        Line(
            r"\{['\"](?:loss|train_runtime)['\"]: [^{}]*\}",
            loss="loss",
            grad_norm="grad_norm",
            runtime_s="train_runtime",
            mean_per_s="train_steps_per_second",
        ),
    )

    def __init__(self) -> None:
        super().__init__()
        self._runtime = Total()
        self._bar: Figures = {}  # the training bar's total, and its latest count and step time
        self._overflowed = False

    def readings(self, said: Figures) -> Iterator[Reading]:
        match said:
            case {"batch": batch}:
                said["gbs"] = float(str(batch).replace(",", ""))
            case {"started": _}:
                self._bar = {}
            case {"overflow": _}:
                self._overflowed = True
            case {"total": total, "count": count, "rate": rate, "unit": unit}:
                # Evaluation has a bar of its own.
                if self._bar.setdefault("total", total) == total and rate:
                    self._bar |= {"count": count, "s": rate if unit == "s/it" else 1 / rate}
            case {"loss": _}:
                step = max(self._bar.get("count", 0), self._runtime.steps + 1)
                runtime_s = positive(said.get("runtime_s")) or 0
                step_s = self._runtime.rise(step, runtime_s)
                said |= {"step": step, "s": step_s if runtime_s else self._bar.get("s")}
                said["skipped"] = self._overflowed or not math.isfinite(said.get("grad_norm", 0))
                self._overflowed = False
            case {"mean_per_s": rate} if not self._steps:
                said["per_s"] = rate  # the closing summary: a mean, with the warm-up in it
        return super().readings(said)
