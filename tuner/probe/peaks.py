"""The probe that reports a rank's peak memory after an optimizer's step, whatever the trainer."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any

from . import after_import, report


def install(device: str) -> None:
    """Registers the patches. `device` is cuda or cpu."""
    peaks = _CudaPeaks() if device == "cuda" else _CpuPeaks()

    def on_step(*_: Any) -> None:
        allocated, reserved = peaks.read()
        report("peak", alloc_mib=allocated / 2**20, reserved_mib=reserved / 2**20)

    after_import("torch.optim.optimizer", lambda m: m.register_optimizer_step_post_hook(on_step))
    if isinstance(peaks, _CpuPeaks):
        after_import("torch.optim.optimizer", peaks.start_with_an_optimizer)


class _CudaPeaks:
    def read(self) -> tuple[int, int]:
        """The bytes allocated and reserved at the peak."""
        cuda = sys.modules["torch"].cuda
        return cuda.max_memory_allocated(), cuda.max_memory_reserved()


class _CpuPeaks:
    """torch keeps no count on CPU, so this counts each storage that an operator reads or makes."""

    def __init__(self) -> None:
        self._peak = self._live = 0
        self._sizes: dict[int, int] = {}
        self._is_counting = False

    def read(self) -> tuple[int, int]:
        """The bytes at the peak, twice, as there is no cache to reserve."""
        return self._peak, self._peak

    def start_with_an_optimizer(self, module: Any) -> None:
        """Loading is over by then. What it left is counted when it is first used."""
        original = module.Optimizer.__init__

        @functools.wraps(original)
        def init(*positional: Any, **named: Any) -> None:
            if not self._is_counting:
                self._is_counting = True
                self._start(sys.modules["torch"])
            original(*positional, **named)

        module.Optimizer.__init__ = init

    def _start(self, torch: Any) -> None:
        base: Any = torch.utils._python_dispatch.TorchDispatchMode
        count, resize = self._count, torch.UntypedStorage.resize_

        plain = (torch.Tensor, torch.nn.Parameter)

        def count_among(values: Any) -> None:
            for each in values:
                if type(each) in plain and each.is_cpu and each.layout == torch.strided:
                    count(each.untyped_storage())
                elif isinstance(each, (tuple, list)):
                    count_among(each)

        class Counter(base):  # type: ignore[misc]
            supports_higher_order_operators = True

            def __torch_dispatch__(
                self, func: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
                    return NotImplemented  # it comes again, with this rank's own tensors
                result = func(*args, **(kwargs or {}))
                count_among((args, result))
                return result

        def counted_resize(storage: Any, size: int) -> Any:
            """FSDP frees and regains its gathered weights so, which no operator shows."""
            result = resize(storage, size)
            count(storage)
            return result

        torch.UntypedStorage.resize_ = counted_resize
        # torch 2.6 crashes if it sets aside a mode that nothing else refers to.
        self._mode = Counter().__enter__()

    def _count(self, storage: Any) -> None:
        key, size = id(storage), storage.nbytes()
        if key not in self._sizes:
            weakref.finalize(storage, self._release, key)
        growth = size - self._sizes.get(key, 0)
        self._sizes[key] = size
        self._live += growth
        self._peak = max(self._peak, self._live)

    def _release(self, key: int) -> None:
        size = self._sizes.pop(key)
        self._live -= size
