"""Cutting the main thread short while it waits for a cluster, which nothing else can interrupt."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_TICK_S = 0.2


class LimitReachedError(Exception):
    """Its text names the limit."""


@contextmanager
def until(limit_reached: Callable[[], str | None]) -> Iterator[None]:
    """The block is left as by Ctrl-C, which Ray's waits and all of our clean-up know."""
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
