"""Reads one rank's torch profiler trace into the seconds that a step spends on each cause.

A rank reads its own trace, so that only the summary travels. The device's work is its kernels, or
on a CPU rank its operators. Communication is exposed while no compute hides it.
"""

from __future__ import annotations

import functools
import json
import math
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .spans import Spans

_KINDS = {  # by an event's category, in today's format and in that of 2021
    **dict.fromkeys(("cpu_op", "operator"), "operator"),
    **dict.fromkeys(("user_annotation", "python_function"), "note"),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "runtime"), "call"),
    **dict.fromkeys(("gpu_memcpy", "gpu_memset", "memcpy", "memset"), "copy"),
    "kernel": "kernel",
}
_OF_THE_HOST = {  # what its events are, by their names
    "step": r"ProfilerStep#",
    "loader": r"enumerate\(DataLoader\)",
    "saving": r"\S*(serialization|state_dict_saver|safetensors/torch)\.py\(\d+\): save",
    "backward": r"autograd::engine::evaluate_function",
    "forward": r"DistributedDataParallel\.forward",
    "optimizer": r"Optimizer\.step#",
    "fused": r"aten::_fused_(adam|sgd)|Optimizer\.step#.*Fused",
    "reduction": r"c10d::allreduce|(nccl|gloo):all_reduce",
    "neighbour": r"(nccl|gloo):(send|recv)|c10d::(send|recv)",
    "collective": r"gloo:|c10d::",
    "nccl": r"nccl:",
    "cache": r"(cuda|hip)(Free|Malloc)$|.*_cuda_emptyCache",
    "softmax": r"aten::_(safe_)?softmax(_backward_data)?$",
    "bmm": r"aten::bmm$",
    "fallback": r"aten::_?slow_conv",
    "work": r"(?!autograd|torch::|c10d)\w+::|CompiledFunction|Torch-Compiled",
    "aten": r"aten::",
}
_OF_KERNELS = {
    "nccl": r"(?i).*[nr]ccl",
    "unaligned": r"(?!.*simt).*gemm.*align[12](?!\d)",
    "fp32": r".*(sgemm|gemm_f32f32|tf32|tensorop_s1688gemm_\d|Cijk_\w+?_S_?B_)",
    "transposes": r".*(nchwToNhwc|nhwcToNchw|batched_transpose)",
    "to host": r"Memcpy DtoH",
    "pageable": r"Memcpy HtoD \(Pageable",
}
_LONG_US = 500  # a gap between two launches is shorter, unless the host does something else
_AMPERE = 8  # from here on, a GPU multiplies bf16 many times faster than fp32
_OFFLOADED = 0.02  # of a step: copies to the host that are more than a loss or a metric


class Event(NamedTuple):
    """A span of a trace, in microseconds."""

    start: float
    end: float
    kind: str
    name: str
    link: int | None  # ties a kernel to the call that launched it
    has_grad: bool  # autograd recorded it


@functools.lru_cache(maxsize=2**16)
def _tags(name: str, is_of_device: bool) -> list[str]:
    patterns = _OF_KERNELS if is_of_device else _OF_THE_HOST
    return [tag for tag, pattern in patterns.items() if re.match(pattern, name)]


def _compact(item: dict[str, Any]) -> Any:
    """An event as it is parsed, so that a large trace is never whole in memory."""
    if "ph" not in item:
        return item
    if item["ph"] != "X" or not (kind := _KINDS.get(str(item.get("cat")).lower())):
        return None
    start, name, args = float(item["ts"]), sys.intern(item["name"]), item.get("args", {})
    if kind == "note" and not _tags(name, False):
        return None
    has_grad = args.get("Sequence number", -1) >= 0
    return Event(start, start + float(item["dur"]), kind, name, args.get("correlation"), has_grad)


class Trace:
    """One rank's trace. Raises `ValueError` for a text that is none, or that shows no work."""

    def __init__(self, text: str) -> None:
        whole = json.loads(text, object_hook=_compact)
        self._about = whole if isinstance(whole, dict) else {"traceEvents": whole}
        events = [x for x in self._about.pop("traceEvents", None) or () if isinstance(x, Event)]
        self._events = defaultdict(list)  # by kind, and by tag
        for each in events:
            is_of_device = each.kind in ("kernel", "copy")
            for tag in _tags(each.name, is_of_device):
                self._events[f"device {tag}" if is_of_device else tag].append(each)
            self._events[each.kind].append(each)
        self._on_gpu = bool(self._events["kernel"])
        if not self._on_gpu and (self._events["call"] or self._events["nccl"]):
            raise ValueError("it is of a GPU job and has no kernels. Profile CUDA's activity too")
        if not (self._on_gpu or self._events["work"]):
            raise ValueError("it has no operators and no kernels. Give a trace of torch.profiler")
        self.steps = sorted(each[:2] for each in self._events["step"])
        self._count = len(self.steps) or len(self._spans("optimizer").parts) or 1
        self.steps = self.steps or [(min(x.start for x in events), max(x.end for x in events))]
        if not (math.isfinite(sum(x.end for x in events)) and self.steps[-1][1] > self.steps[0][0]):
            raise ValueError("it has events whose times are no numbers, or steps of no length")

    def summary(
        self, apart: Iterable[tuple[float, float]] = (), lines: Sequence[tuple[float, str]] = ()
    ) -> dict[str, Any]:
        """The seconds of a step in each part, and within those for each cause.

        The spans `apart` are left out. `lines` are samples of where the script was.
        """
        window, loader = Spans([(self.steps[0][0], self.steps[-1][1])]), self._spans("loader")
        window -= Spans(apart)
        work, sent = self._work(loader)
        compute, rest = work & window, window - work
        exposed, rest = sent & rest, rest - sent
        copies, rest = self._spans("copy") & rest, rest - self._spans("copy")
        data, idle = rest & loader, rest - loader
        parts = {"compute": compute, "communication": exposed, "copies": copies, "data": data}
        bubble = exposed & self._launched_in(self._spans("neighbour"), "device nccl")
        causes = {**self._of_waits(idle, copies, window.length), "pipeline_bubble": bubble}
        lengths = {name: each.length for name, each in causes.items()}
        # The GPU lags the host, so these count by their share of the work that the steps launched.
        work = (work & self._launched_in(window)) or compute
        scale = compute.length / (work.length or 1)
        lengths.update({name: scale * x.length for name, x in self._of_compute(work).items()})
        # One line that holds the whole step, such as `trainer.train()`, explains nothing.
        lines = lines if len({line for _, line in lines}) > 1 else ()
        sampled = Counter(line for moment, line in lines if moment in causes["host_work"])
        seconds, waits = 1e-6 / self._count, exposed - bubble
        return {
            "rank": self._about.get("distributedInfo", {}).get("rank"),
            "on_gpu": self._on_gpu,
            "parts": {k: v.length * seconds for k, v in {**parts, "idle": idle}.items()},
            "causes": {name: length * seconds for name, length in lengths.items()},
            "waits": [(waits & Spans([step])).length for step in self.steps[:50]],
            "kernels": len(self._events["kernel" if self._on_gpu else "work"]) / self._count,
            "reductions": self._reductions() / self._count,
            "frees": len(self._events["cache"]) / self._count,
            "line": next((line for line, _ in sampled.most_common(1)), None),
        }

    def _spans(self, tag: str) -> Spans:
        return Spans(self._events[tag])

    def _work(self, loader: Spans) -> tuple[Spans, Spans]:
        """When the device computes, and when it communicates."""
        if not self._on_gpu:
            return self._spans("work") - loader, self._spans("collective")
        kernels = (x for x in self._events["kernel"] if "nccl" not in _tags(x.name, True))
        return Spans(kernels), self._spans("device nccl")

    @functools.cached_property
    def _launched_at(self) -> dict[int | None, float]:
        return {each.link: each.start for each in self._events["call"]}

    def _launched_in(self, spans: Spans, kind: str = "kernel") -> Spans:
        """The device's work that the host asked for during these spans."""
        if not (self._on_gpu and spans):
            return spans
        return Spans(x for x in self._events[kind] if self._launched_at.get(x.link, -1) in spans)

    def _of_compute(self, compute: Spans) -> dict[str, Spans]:
        backward, found = self._spans("backward"), {}
        # Only a forward pass records a graph, so one inside the backward pass is a repeat.
        again = Spans(x for x in self._events["aten"] if x.has_grad and x.start in backward)
        found["recomputation"] = self._launched_in(again)
        if self._events["softmax"] and self._events["bmm"]:
            found["attention"] = self._launched_in(self._spans("softmax") | self._spans("bmm"))
        if self._on_gpu:
            found["fallback"] = self._launched_in(self._spans("fallback"))
            found["transposes"] = self._spans("device transposes")
        if self._on_gpu and not self._events["fused"]:
            found["optimizer"] = self._launched_in(self._spans("optimizer"))
        devices = self._about.get("deviceProperties") or [{}]
        if devices[0].get("computeMajor", 0) >= _AMPERE:
            found["unaligned_shapes"] = self._spans("device unaligned")
            found["precision"] = self._spans("device fp32")
        return {cause: spans & compute for cause, spans in found.items()}

    def _of_waits(self, idle: Spans, copies: Spans, whole_us: float) -> dict[str, Spans]:
        found = {"saving": idle & self._spans("saving"), "offload": Spans()}
        if self._spans("device to host").length > _OFFLOADED * whole_us:
            found["offload"] = copies | (idle & self._spans("optimizer"))
        found["pageable"] = (copies & self._spans("device pageable")) - found["offload"]
        idle -= found["saving"] | found["offload"]
        long = Spans(gap for gap in idle.parts if gap[1] - gap[0] > _LONG_US)
        found["host_work"] = long | (idle & self._spans("cache"))
        return {**found, "small_kernels": idle - found["host_work"]}

    def _reductions(self) -> int:
        """The backward passes in which DDP reduces its gradients."""
        backward = self._spans("backward")
        reducing = Spans(x for x in self._events["reduction"] if x.start in backward)
        starts = sorted(each.start for each in self._events["forward"])
        passes = zip(starts, [*starts[1:], self.steps[-1][1]])  # noqa: B905
        return sum(bool(reducing & Spans([each])) for each in passes)
