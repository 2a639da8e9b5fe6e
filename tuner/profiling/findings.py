"""From the ranks' traces and timers to a step's shares, and the causes that are worth a fix.

A summary is what `tuner.probe.profile.trace` makes of one rank's trace. A part is one of the five
that add up to the step, and each cause lies within a part.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import Any

from tuner.records import Bottleneck, StepProfile

Summary = Mapping[str, Any]
PARTS = ("compute", "communication", "copies", "data", "idle")
_OF_COMPUTE = {  # the finding for each of a summary's causes, and what its evidence says
    "recomputation": ("recomputation", "forward passes repeated in the backward pass"),
    "precision": ("precision", "matrix products in fp32 or TF32"),
    "unaligned_shapes": ("unaligned_shapes", "old kernels, for sizes that are no multiple of 8"),
    "attention": ("slow_kernel", "attention that is not fused"),
    "fallback": ("slow_kernel", "convolutions that fall back from cuDNN"),
    "transposes": ("slow_kernel", "transposes between NCHW and NHWC"),
    "optimizer": ("slow_kernel", "an optimizer that is not fused"),
}
_PART_OF = {"pipeline_bubble": "communication", "pageable": "copies"}  # the others are of idle
# The least share of a step that is a finding. Healthy jobs wait a little too.
_LEAST = dict.fromkeys(("communication", "pipeline_bubble", "precision", "small_kernels"), 0.15)
_LEAST |= dict.fromkeys(("data_loading", "straggler", "host_work", "padding"), 0.1)
_LEAST_OTHERWISE = 0.05
_BETWEEN_OPERATORS = 0.4  # on a CPU rank, Python never runs ahead of the work
_MANY_FREES = 10  # calls a step; the allocator's cache makes none once it is warm


def of_traces(summaries: Sequence[Summary]) -> StepProfile:
    """The profile of one job's traces, one for each of some of its ranks."""
    parts, causes = (_means(summaries, name) for name in ("parts", "causes"))
    return _Step(summaries, parts, causes).profile()


def of_a_launch(ranks: Sequence[Mapping[str, Any]]) -> StepProfile | None:
    """The profile from the probe's reports, if there are any.

    A profiler slows the host, so the step and its stalls come from the timers in other steps.
    """
    if not ranks:
        return None
    timers, traces = _means(ranks, "timers"), [each.get("trace", {}) for each in ranks]
    step_s, summaries = timers["step"], [each for each in traces if "parts" in each]
    traced, causes = _means(summaries, "parts"), _means(summaries, "causes")
    busy = {name: traced[name] for name in ("compute", "communication", "copies")}
    stalls = {name: timers[name] for name in ("data", "saving", "evaluation", "gc")}
    if _on_gpu(summaries):  # the host may stall while the GPU is still busy
        stalls = _fitted(stalls, min(sum(stalls.values()), step_s - sum(busy.values())))
    rest_s = step_s - sum(stalls.values())
    # The traced steps may be longer or shorter than others, so a wait must show in both.
    idle_s = max(0, traced["idle"] - stalls["gc"])
    idle_s = min(rest_s * idle_s / (idle_s + sum(busy.values()) or 1), idle_s)
    idle_s = max(0, min(idle_s, rest_s - sum(busy.values())) if _on_gpu(summaries) else idle_s)
    parts = Counter(_fitted(busy, rest_s - idle_s) if summaries else {"compute": rest_s})
    for name, seconds in causes.items():
        part = "compute" if name in _OF_COMPUTE else _PART_OF.get(name, "idle")
        causes[name] = seconds * (idle_s if part == "idle" else parts[part]) / (traced[part] or 1)
    parts["data"] = stalls.pop("data")
    parts["idle"] = idle_s + sum(stalls.values())
    batch = _means([each for each in ranks if "batch" in each], "batch")
    stalls["padding"] = parts["compute"] * batch["padding"] / (batch["slots"] or 1)
    causes = Counter({**causes, **stalls})
    problem = next((each["problem"] for each in traces if "problem" in each), None)
    problem = None if summaries else problem or "the launch ended first"
    odd = max((each.get("odd_size", 0) for each in ranks), default=0)
    spare = min(each["timers"]["spare_workers"] for each in ranks)
    return replace(
        _Step(summaries, parts, causes, odd).profile(), spare_workers=spare, problem=problem
    )


def _on_gpu(summaries: Sequence[Summary]) -> bool:
    return any(each["on_gpu"] for each in summaries)


def _means(ranks: Sequence[Mapping[str, Any]], section: str) -> Any:
    """A section's figures as means over the ranks. One that is missing reads as 0."""
    names = {name for each in ranks for name in each[section]}
    return Counter({k: fmean(each[section].get(k, 0) for each in ranks) for k in names})


def _fitted(seconds: Mapping[str, float], total_s: float) -> dict[str, float]:
    """The same proportions, adding up to `total_s`."""
    scale = max(0, total_s) / (sum(seconds.values()) or 1)
    return {name: scale * each for name, each in seconds.items()}


@dataclass(frozen=True)
class _Step:
    """A step's seconds, as means over the ranks."""

    summaries: Sequence[Summary]
    parts: Mapping[str, float]
    causes: Mapping[str, float]
    odd_size: int = 0  # the largest size of a weight that is no multiple of 8

    def profile(self) -> StepProfile:
        step_s, found = sum(self.parts.values()), []
        least = _LEAST | ({} if _on_gpu(self.summaries) else {"small_kernels": _BETWEEN_OPERATORS})
        candidates = (*self._of_compute(), *self._of_communication(), *self._of_the_host())
        for cause, seconds, what, kind in candidates:
            if seconds / step_s >= least.get(cause, _LEAST_OTHERWISE):
                evidence = f"{_ms(seconds)} of a step of {_ms(step_s)} go to {what}"
                found.append(Bottleneck(cause, seconds / step_s, evidence, kind))
        shares = tuple((name, self.parts[name] / step_s) for name in PARTS)
        return StepProfile(step_s, shares, (*sorted(found, key=lambda x: -x.share),))

    def _typical(self, name: str) -> float:
        return float(median([each[name] for each in self.summaries] or [0]))

    def _of_compute(self) -> Iterator[tuple[str, float, str, str]]:
        for name, (cause, what) in _OF_COMPUTE.items():
            kind = name * (cause == "slow_kernel")
            if cause == "unaligned_shapes" and (size := self.odd_size):
                what, kind = f"old kernels, as a weight has a size of {size:,}", str(size)
            yield cause, self.causes[name], what, kind
        yield "padding", self.causes["padding"], "padding", ""

    def _of_communication(self) -> Iterator[tuple[str, float, str, str]]:
        bubble_s = self.causes["pipeline_bubble"]
        yield "pipeline_bubble", bubble_s, "waiting for another pipeline stage", ""
        rest_s, passes = self.parts["communication"] - bubble_s, self._typical("reductions")
        # The rank that comes last waits for no other, so its time is the transfer's own.
        steps = [
            step for step in zip(*(x["waits"] for x in self.summaries), strict=False) if any(step)
        ]
        late_s = rest_s * median([1 - min(step) / fmean(step) for step in steps] or [0])
        last = {step.index(min(step)) for step in steps}
        who = "the slowest rank, which is another from step to step"
        if len(last) == 1:
            place = last.pop()
            who = f"rank {self.summaries[place]['rank'] or place}, which is the slowest"
        yield "straggler", late_s, f"waiting for {who}", ""
        repeated_s = (rest_s - late_s) * (1 - 1 / passes) if passes >= 2 else 0
        what = f"reducing gradients {passes:.0f} times, where once would do"
        yield "gradient_sync", repeated_s, what, ""
        yield "communication", rest_s - late_s - repeated_s, "collectives that no compute hides", ""

    def _of_the_host(self) -> Iterator[tuple[str, float, str, str]]:
        causes, gaps_s = self.causes, self.causes["host_work"]
        yield "data_loading", self.parts["data"], "waiting for data from the loader", ""
        yield "data_loading", causes["pageable"], "copies from memory that is not pinned", "pinning"
        yield "offload", causes["offload"], "copies to the host, and the optimizer there", ""
        yield "saving", causes["saving"], "saving checkpoints", ""
        yield "evaluation", causes["evaluation"], "evaluation", ""
        frees, line = (
            self._typical("frees"),
            next((x["line"] for x in self.summaries if x["line"]), None),
        )
        if causes["gc"] > gaps_s:
            what, kind = "Python's garbage collector", "gc"
        elif frees >= _MANY_FREES:
            what, kind = f"the host, which frees or allocates memory {frees:,.0f} times", "cache"
        else:
            what, kind = f"work on the host{f', most of it at {line}' * bool(line)}", ""
        yield "host_work", causes["gc"] + gaps_s, what, kind
        unit = "kernels" if _on_gpu(self.summaries) else "operators"
        what = f"the gaps between {self._typical('kernels'):,.0f} small {unit}"
        yield "small_kernels", causes["small_kernels"], what, ""


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.0f} ms" if seconds >= 0.1 else f"{1000 * seconds:.3g} ms"
