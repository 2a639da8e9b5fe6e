"""Measures where a step's time goes: by timers in every step, and by a trace of a few.

tune asks for the trace once it has timed the launch, as a profiler slows the steps that it sees,
and on a GPU those after them too.
"""

from __future__ import annotations

import math
import os
import re
import sys
import sysconfig
import threading
import time
from pathlib import Path
from typing import Any

from .. import CHANNEL, after_import, before, report
from . import stalls
from .trace import Trace

ASKED = ".trace"  # a file with this suffix, beside the rank's reports, asks for a trace
_WARM_UP = 2
_TRACED_S, _MOST_TRACED = 0.3, 4
_REPORT_S = 0.1
_SAMPLE_S = 0.002
_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[2]))


def install(at: int | None = None) -> None:
    """Registers the patches. With `at`, it traces the steps after that one unasked."""
    stalls.install()
    after_import("torch", _Profiler(at).patch_torch)


class _Profiler:
    """Follows the steps of the first optimizer, and traces a few of them once."""

    def __init__(self, at: int | None) -> None:
        self._at, self._asked = at, Path(os.environ.get(CHANNEL, "") + ASKED)
        self._stepper: Any = None
        self._has_passed: bool | None = None  # a backward pass since the last step; None if never
        self._steps, self._due_at = 0, 0.0
        self._last: dict[str, float] = {}  # the timers at the end of the last plain step
        self._totals: list[dict[str, float]] = [{}]  # of the plain steps so far, after each
        self._tracing: _Tracing | None = None
        self._has_traced = False
        self._spare: int | None = None

    def patch_torch(self, torch: Any) -> None:
        """Hooks every optimizer and every backward pass."""
        if hasattr(torch, "compiler"):
            self._torch = torch
            before(torch.optim.Optimizer, "__init__", self._hook)
            before(torch.autograd, "backward", self._on_backward)

    def _hook(self, *_: Any, **__: Any) -> None:
        if self._stepper is None:
            self._stepper, hooks = False, sys.modules["torch.optim.optimizer"]
            hooks.register_optimizer_step_post_hook(self._torch.compiler.disable(self._on_step))

    def _on_backward(self, *_: Any, **__: Any) -> None:
        is_first, self._has_passed = not self._has_passed, True
        stalls.note_training()
        if is_first and self._steps and not self._has_traced and self._asked.exists():
            self._try(self._prepare)  # which takes each rank its own time, so not at a step's end

    def _on_step(self, optimizer: Any, *_: Any) -> None:
        self._stepper = self._stepper or optimizer
        # A subclass may call its parent's `step`, and DeepSpeed steps once for each group.
        if optimizer is not self._stepper or self._has_passed is False:
            return
        self._has_passed = self._has_passed and False
        self._steps += 1
        stalls.note_training()
        if self._tracing:
            self._try(self._trace)
            self._last = {}
            return
        self._count()
        is_due = self._steps == self._at or (self._has_passed is None and self._asked.exists())
        if is_due and not self._has_traced:
            self._try(self._prepare)

    def _count(self) -> None:
        """Adds a plain step, and reports the means of the later ones, when queues have drained."""
        now, totals = {**stalls.spent_s, "step": time.perf_counter()}, self._totals
        if self._last:
            totals.append({k: totals[-1].get(k, 0) + now[k] - self._last.get(k, 0) for k in now})
        self._last = now if self._steps >= _WARM_UP else {}
        if len(totals) > 1 and (now["step"] > self._due_at or len(totals) < 32):
            self._due_at, first = now["step"] + _REPORT_S, len(totals) // 4
            count = len(totals) - 1 - first
            means = {k: (v - totals[first].get(k, 0)) / count for k, v in totals[-1].items()}
            self._spare = _spare_workers() if self._spare is None else self._spare
            report("job", timers={**means, "spare_workers": self._spare}, steps=len(totals) - 1)

    def _prepare(self) -> None:
        self._has_traced = True
        if self._torch.autograd._profiler_enabled():
            raise RuntimeError("the script runs a profiler of its own")
        step_s = self._totals[-1].get("step", _TRACED_S) / max(1, len(self._totals) - 1)
        self._tracing = _Tracing(self._torch, min(_MOST_TRACED, max(1, round(_TRACED_S / step_s))))

    def _trace(self) -> None:
        assert self._tracing is not None
        if summary := self._tracing.end_step():
            self._tracing = None
            report("job", trace=summary)

    def _try(self, part: Any) -> None:
        """Runs a part of the tracing. If that fails the job goes on, and the profile says so."""
        try:
            part()
        except Exception as error:
            self._tracing = None
            report("job", trace={"problem": f"{type(error).__name__}: {error}"[:200]})


class _Tracing:
    """A trace of `count` whole steps, from the end of the one under way."""

    def __init__(self, torch: Any, count: int) -> None:
        self._torch, self._left, kinds = torch, count, torch.profiler.ProfilerActivity
        self._on_gpu = torch.cuda.is_initialized()
        self._profiler = torch.profiler.profile(
            activities=[kinds.CPU, kinds.CUDA][: 1 + self._on_gpu]
        )
        self._profiler.prepare_trace()
        self._step: Any = None
        self._began = 0.0
        self._lines: list[tuple[float, str]] = []

    def end_step(self) -> dict[str, Any] | None:
        """Ends a step, and after the last returns the trace's summary."""
        if self._on_gpu and not (self._step and self._left):  # the host runs ahead of the GPU
            self._torch.cuda.synchronize()
        if self._step:
            self._step.__exit__(None, None, None)
        else:
            self._profiler.start_trace()
            threading.Thread(target=self._sample, args=[threading.get_ident()], daemon=True).start()
        self._left -= 1
        if self._left < 0:
            return self._summary()
        self._step = self._torch.profiler.record_function(f"ProfilerStep#{self._left}").__enter__()
        self._began = self._began or time.perf_counter()
        return None

    def _sample(self, thread: int) -> None:
        """Notes which line of the user's own code runs, so that a long gap can be named."""
        while self._left >= 0:
            time.sleep(_SAMPLE_S)
            frame: Any = sys._current_frames().get(thread)
            while frame and not _is_the_users(frame.f_code.co_filename):
                frame = frame.f_back
            if frame:
                line = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
                self._lines.append((time.perf_counter(), line))

    def _summary(self) -> dict[str, Any]:
        self._profiler.stop_trace()
        file = Path(os.environ[CHANNEL] + ".json")
        self._profiler.export_chrome_trace(str(file))
        trace = Trace(file.read_text(encoding="utf-8", errors="replace"))
        file.unlink()

        def at(moment: float) -> float:
            return trace.steps[0][0] + 1e6 * (moment - self._began)

        apart = [(at(start), at(end)) for start, end in stalls.pauses]
        return trace.summary(apart, [(at(moment), line) for moment, line in self._lines])


def _spare_workers() -> int:
    """How many copies of each rank the node's memory holds. In time a worker becomes one."""
    text = "".join(Path("/proc", name).read_text() for name in ("meminfo", "self/status"))
    kib = {name: int(size) for name, size in re.findall(r"(\w+):\s+(\d+) kB", text)}
    free = min(
        kib["MemAvailable"], 1024 * int(os.environ.get("SLURM_MEM_PER_NODE") or 0) or math.inf
    )
    return int(
        free / (kib.get("RssAnon") or kib["VmRSS"]) / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    )


def _is_the_users(file: str) -> bool:
    return not (file.startswith((*_LIBRARIES, "<")) or "-packages/" in file)
