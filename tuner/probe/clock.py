"""The step clock: it times steps and reports them, and never makes the host wait for the GPU."""

from __future__ import annotations

import sys
import time
from collections import deque
from typing import Any

from . import report
from .profile.stalls import spent_s

_BETWEEN_S = 0.1  # quick steps are reported together, or that would slow them


class StepClock:
    """Times each step from the end of the one before: by CUDA events, or on CPU by the host.

    The host runs ahead of the GPU, so a step is reported only once its event has completed.
    """

    def __init__(self, on_gpu: bool) -> None:
        """Starts the first step."""
        self._cuda = sys.modules["torch"].cuda if on_gpu else None
        self._reported = self._mark()  # the end of the last step that was reported
        self._waiting: deque[tuple[Any, dict[str, Any]]] = deque()
        self._due_at, self._waited_s = 0.0, spent_s["data"]

    def end_step(self, **record: Any) -> None:
        """Ends a step. The values of its report may be tensors of one element."""
        # The copies are queued before the event, so they have arrived once it has completed.
        record = {name: _copy_to_host(value) for name, value in record.items()}
        if waited_s := spent_s["data"]:
            record["data_wait_s"], self._waited_s = waited_s - self._waited_s, waited_s
        if self._cuda:
            record["mem_alloc_mib"] = self._cuda.max_memory_allocated() / 2**20
            record["mem_reserved_mib"] = self._cuda.max_memory_reserved() / 2**20
        self._waiting.append((self._mark(), record))
        if time.perf_counter() > self._due_at:
            self.report()

    def report(self) -> None:
        """Reports the steps that the device has finished."""
        self._due_at = time.perf_counter() + _BETWEEN_S
        while self._waiting and self._waiting[0][0].query():
            end, record = self._waiting.popleft()
            numbers = {k: v.item() if hasattr(v, "item") else v for k, v in record.items()}
            report("step", step_s=self._reported.elapsed_time(end) / 1000, **numbers)
            self._reported = end

    def finish(self) -> None:
        """Waits for the last step, and reports all that are left."""
        if self._waiting:
            self._waiting[-1][0].synchronize()
        self.report()

    def _mark(self) -> Any:
        if not self._cuda:
            return _HostEvent()
        event = self._cuda.Event(enable_timing=True)
        event.record()
        return event


class _HostEvent:
    """A moment on the host's clock, with the methods of a recorded `torch.cuda.Event`."""

    def __init__(self) -> None:
        self._at_ms = 1000 * time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        """It has already happened."""

    def elapsed_time(self, end: _HostEvent) -> float:
        return end._at_ms - self._at_ms


def _copy_to_host(value: Any) -> Any:
    """Queues a tensor's copy. `item()` on the GPU would wait for the next step's kernels too."""
    if hasattr(value, "placements"):  # a DTensor
        if not all(each.is_replicate() for each in value.placements):
            return None  # its value would take a collective
        value = value.to_local()
    if hasattr(value, "detach"):
        return value.detach().to("cpu", non_blocking=True, copy=True)
    return value
