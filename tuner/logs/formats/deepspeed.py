"""DeepSpeed's own timer, and its pipeline engine's."""

import math
import statistics
from collections.abc import Iterator

from tuner.logs.formats.declared import AMOUNT, Figures, Format, Line, Total, positive
from tuner.logs.readings import WHOLE, Fact, Reading, stamp_s

_MOST_HELD = 20  # reports to collect before estimating a batch size that is never printed
_UNTIMED_STEPS = 2  # first steps, which the running mean leaves out


class DeepSpeedLog(Format):
    """Reads DeepSpeed's log. Its timer prints rates, so steps wait until the batch is known."""

    lines = (
        Line(r'(?P<history>)"log_history":'),
        Line(rf"\btrain_batch_size(?: \.+ |\"?\s*[:=] ?)(?P<gbs>{WHOLE})"),
        Line(rf"\bskipped=(?P<skips>{WHOLE})"),
        Line(rf"\bMax_MA (?P<alloc>{AMOUNT}) (?P<unit>GB)"),
        Line(rf"\bMax_CA (?P<reserved>{AMOUNT}) (?P<unit>GB)"),
        Line(rf"MaxMemAllocated=(?P<alloc>{AMOUNT})(?P<unit>GB)"),
        Line(
            rf"\bsteps: (?P<step>{WHOLE}) loss: .{{1,200}}?iter time",
            s=r"iter time \(s\)",
            rate="samples/sec",
            loss="loss",
        ),
        Line(
            rf"(?:\b\d+/|\bglobal_step=)(?P<step>{WHOLE}), (?:RunningAvg)?SamplesPerSec",
            mean_rate="(?:RunningAvg)?SamplesPerSec",
            rate="CurrSamplesPerSec",
        ),
    )

    def __init__(self) -> None:
        super().__init__()
        self._gbs = self._skips = 0.0
        self._has_skipped = self._is_trainer_state = False
        self._held: list[Figures] = []  # the timer's reports
        self._sample_s = Total()  # the timed steps' seconds for each sample

    def readings(self, said: Figures) -> Iterator[Reading]:
        said["skipped"] = self._has_skipped
        match said:
            case {"history": _}:
                self._is_trainer_state = True
            case {"gbs": _} if self._is_trainer_state:  # its batch is that of one process
                return
            case {"gbs": gbs}:
                self._gbs = gbs or self._gbs
            case {"skips": skips}:
                self._has_skipped, self._skips = skips > self._skips, skips
            case {"s": step_s, "rate": rate}:
                said["gbs"] = self._gbs or step_s * rate
            case {"step": step, "mean_rate": mean} if step and positive(mean):
                # Old releases print only the running mean.
                timed = step - _UNTIMED_STEPS
                sample_s = self._sample_s.rise(timed, timed / mean) or 1 / mean
                self._held.append(said | {"rate": positive(said.get("rate")) or 1 / sample_s})
                if self._gbs or len(self._held) >= _MOST_HELD:
                    yield from self.finish()
        yield from super().readings(said)

    def finish(self) -> Iterator[Reading]:
        """Yields the held rate reports as steps, estimating the global batch if none was printed.

        It also runs in mid-log. If the batch cannot be estimated, the reports are dropped.
        """
        held, self._held, clock = self._held, [], Total(value=math.nan)
        # The batch is the rate times the seconds per step between two time stamps.
        batches = [
            each["rate"] * step_s
            for each in held
            if (step_s := clock.rise(each["step"], stamp_s(each["before"]) or math.nan))
        ]
        if batches and not self._gbs:
            self._gbs = max(1, round(statistics.median(batches)))
            yield Fact("gbs", self._gbs)
        for each in held:
            yield from super().readings(each | {"s": self._gbs / each["rate"]})
