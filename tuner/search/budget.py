"""The limits in time: the study's wall time and GPU-hours, and the end of the allocation.

The allocation is the scheduler's job that tune runs in.
"""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tuner.spec.job import Request
from tuner.spec.units import clock, counted, hours_unit
from tuner.store.ledger import CostMeter

_CLOSING_S = 1.5  # to cut the last trial and give the devices back
_LATE_S = 1.0  # a trial may take this much longer than expected before it is cut
_LEAVING_S = 15.0  # to save the study and end Ray before the scheduler does
_TICK_S = 0.2


@dataclass
class TimeBudget:
    """What is left of the wall time, the GPU-hours and the allocation."""

    job: Request  # the limits hold before its hardware is known
    meter: CostMeter
    ends_at: float | None = None  # the allocation's end, in seconds since the epoch
    cold_start_s: float = 0  # of the trainer, as measured

    def __str__(self) -> str:
        budget, spent = self.job.spec.budget, self.meter.read()
        parts = [f"up to {counted(budget.trials, 'trial')}"]
        if budget.time:
            parts.append(f"{clock(budget.time)} of wall time ({clock(spent.wall_s)} spent)")
        if budget.gpu_hours:
            parts.append(f"{self._device_hours} ({spent.gpu_hours:.3g} spent)")
        text = f"Budget: {', '.join(parts)}"
        if self.ends_at:
            text += f"; the allocation ends in {clock(self.ends_at - time.time())}"
        return text

    def used_up(self) -> str | None:
        """Names the limit that has been reached, if any. Running trials must then stop."""
        return self.lacks(0)

    def lacks(self, seconds: float) -> str | None:
        """Names the limit that these further seconds would pass, if any."""
        left_s, limit = self._nearest()
        if left_s > (seconds and seconds + _LATE_S):
            return None
        if limit is None:
            return "the allocation ends before another trial would. Submit the study again"
        return (
            f"the budget of {limit} {'leaves no room for another trial' if seconds else 'is spent'}"
        )

    @property
    def left_s(self) -> float:
        """The seconds that trials have until the nearest limit; infinite if there is none."""
        return self._nearest()[0] - _LATE_S

    @property
    def _device_hours(self) -> str:
        """The limit of `--gpu-hours`, with its unit."""
        return f"{self.job.spec.budget.gpu_hours:g} {hours_unit(self.job.device)}"

    def _nearest(self) -> tuple[float, str | None]:
        """The seconds until the nearest limit, and its size; None for the allocation's end."""
        budget, spent = self.job.spec.budget, self.meter.read()
        limits: list[tuple[float, str | None]] = []
        if budget.time:
            limits.append((budget.time - spent.wall_s - _CLOSING_S, clock(budget.time)))
        if budget.gpu_hours:
            left_s = (budget.gpu_hours - spent.gpu_hours) * 3600
            devices = max(self.job.gpus, self.meter.devices())
            limits.append((left_s / devices - _CLOSING_S, self._device_hours))
        limits.append((self.ends_at - time.time() - _LEAVING_S if self.ends_at else math.inf, None))
        return min(limits, key=lambda each: each[0])


class LimitReachedError(Exception):
    """A time limit interrupted an `until` block. Its text names the limit."""


@contextmanager
def until(limit_reached: Callable[[], str | None]) -> Iterator[None]:
    """Interrupts the block with `LimitReachedError` once `limit_reached` names a limit.

    The block is left as by Ctrl-C, which Ray's waits and all of our clean-up handle. Use it only in
    the main thread, as it takes over SIGALRM.
    """
    main, ended, reached = threading.get_ident(), threading.Event(), list[str]()

    def interrupt(*_: object) -> None:
        if reached and not ended.is_set():
            raise KeyboardInterrupt

    def watch() -> None:
        while not (reached or ended.wait(_TICK_S)):
            if limit := limit_reached():
                reached.append(limit)
                signal.pthread_kill(main, signal.SIGALRM)

    before, watcher = signal.signal(signal.SIGALRM, interrupt), threading.Thread(target=watch)
    try:
        try:
            watcher.start()
            yield
        finally:
            ended.set()
    except KeyboardInterrupt:
        if not reached:
            raise
        raise LimitReachedError(reached[0]) from None
    finally:
        watcher.join()
        signal.signal(signal.SIGALRM, before)
