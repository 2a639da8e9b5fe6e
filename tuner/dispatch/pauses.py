"""Noticing that this process stood still, as after Ctrl-Z or on a laptop that slept."""

import threading
import time
from typing import Self

_TICK_S = 0.5
_PAUSE_S = 5.0  # no load delays a sleeping thread this long


class PauseWatch:
    def __init__(self) -> None:
        self._ticked_at, self._longest_s = time.time(), 0.0
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._tick, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    @property
    def paused_s(self) -> float:
        """The longest pause so far, or 0."""
        longest_s = max(time.time() - self._ticked_at, self._longest_s)
        return longest_s if longest_s > _PAUSE_S else 0

    def _tick(self) -> None:
        while not self._closed.wait(_TICK_S):
            self._longest_s = max(self._longest_s, time.time() - self._ticked_at)
            self._ticked_at = time.time()
