"""Timers for what stops a training loop now and then, which a few traced steps would miss."""

from __future__ import annotations

import functools
import gc
import threading
import time
from collections import defaultdict, deque
from typing import Any

from .. import after_import

spent_s: dict[str, float] = defaultdict(float)  # so far, by cause
pauses: deque[tuple[float, float]] = deque(maxlen=64)  # the latest saves and evaluations
_open: list[tuple[str, Any, float]] = []  # the stall under way: its cause, its owner, its start
_SAVES = {
    "torch": "save",
    "safetensors.torch": "save_file",
    "torch.distributed.checkpoint": "save",
}


def install() -> None:
    """Registers the patches."""
    after_import("torch.utils.data", lambda module: _time_loaders(module.DataLoader))
    after_import("torchdata.stateful_dataloader", lambda m: _time_loaders(m.StatefulDataLoader))
    after_import("torch", _time_evaluations)
    for module, name in _SAVES.items():
        after_import(module, functools.partial(_time, "saving", name))
    gc.callbacks.append(_time_collections)


def note_training() -> None:
    """A module that is in evaluation mode while the model trains is only frozen."""
    _open.clear()


def _begin(cause: str, owner: Any) -> None:
    if _open and cause == "saving" and _open[0][0] == "evaluation":  # it may save before `train()`
        _end(_open[0][1])
    if not _open and threading.current_thread() is threading.main_thread():
        _open.append((cause, owner, time.perf_counter()))


def _end(owner: Any) -> None:
    if _open and _open[0][1] is owner and threading.current_thread() is threading.main_thread():
        (cause, _, began), now = _open.pop(), time.perf_counter()
        spent_s[cause] += now - began
        if cause in ("saving", "evaluation"):
            pauses.append((began, now))


def _time(cause: str, name: str, owner: Any) -> None:
    if original := getattr(owner, name, None):

        @functools.wraps(original)
        def timed(*given: Any, **named: Any) -> Any:
            _begin(cause, original)
            try:
                return original(*given, **named)
            finally:
                _end(original)

        setattr(owner, name, timed)


def _time_loaders(kind: Any) -> None:
    """Times each batch, and the start of each epoch's workers."""
    original, timed = kind.__iter__, set()

    @functools.wraps(original)
    def iterate(loader: Any) -> Any:
        iterator = original(loader)
        if type(iterator) not in timed:
            timed.add(type(iterator))
            _time("data", "__next__", type(iterator))
        return iterator

    kind.__iter__ = iterate
    _time("data", "__iter__", kind)


def _time_evaluations(torch: Any) -> None:
    """An evaluation lasts from a model's `eval()` to its `train()`."""
    if not hasattr(getattr(torch, "compiler", None), "is_compiling"):  # before 2.3
        return
    kind = torch.nn.Module
    evaluate, train = kind.eval, kind.train

    @functools.wraps(evaluate)
    def begin(module: Any) -> Any:
        if module.training and not torch.compiler.is_compiling():
            _begin("evaluation", module)
        return evaluate(module)

    @functools.wraps(train)
    def end(module: Any, mode: bool = True) -> Any:
        if mode and _open:
            _end(module)
        return train(module, mode)

    kind.eval, kind.train = begin, end


def _time_collections(phase: str, _: Any) -> None:
    if phase == "start":
        _begin("gc", gc)
    else:
        _end(gc)
