"""Which nodes to keep away from."""

import statistics
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from tuner.dispatch.agent import Node
from tuner.records import Outcome

_SLOW = 2 / 3  # of the other nodes' rate
_KEEPS_FAILING = 2


class Health:
    """A barred node is never used again in this run; a doubted one, only for want of others."""

    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify, self._lock = notify, threading.Lock()
        self.barred: Mapping[str, str] = {}  # why, by id
        self.doubted: frozenset[str] = frozenset()
        self._failures: Counter[str] = Counter()  # since the node last ran a trial through
        self._tflops: dict[Node, float] = {}
        self._slow: set[Node] = set()

    def bar(self, node: Node, why: str) -> None:
        with self._lock:
            self.barred = {**self.barred, node.id: why}
        self._notify(f"Keeping away: {why}")

    def note_trial(self, nodes: Sequence[Node], outcome: Outcome, blamed: Node | None) -> None:
        with self._lock:
            if outcome is Outcome.OK:
                for node in nodes:
                    del self._failures[node.id]
            if blamed is None:
                return
            self._failures[blamed.id] += 1
            failures = self._failures[blamed.id]
            # The layout gets one more try after an infrastructure fault, so that goes elsewhere.
            if outcome is Outcome.INFRA or failures >= _KEEPS_FAILING:
                self.doubted |= {blamed.id}
        if failures == _KEEPS_FAILING:
            self._notify(f"Node {blamed.host} keeps failing; it is avoided where others are free")

    def failures(self, node: Node) -> int:
        return self._failures[node.id]

    def note_rates(self, tflops: Mapping[Node, float]) -> None:
        with self._lock:
            self._tflops |= tflops
            for node in self._tflops.keys() - self._slow:
                others = [rate for other, rate in self._tflops.items() if other != node]
                if others and (share := self._tflops[node] / statistics.median(others)) < _SLOW:
                    self._slow.add(node)
                    self.doubted |= {node.id}
                    self._notify(
                        f"Node {node.host} computes at {share:.0%} of the others' speed; "
                        "it is avoided where others are free"
                    )
