"""Checks that NVML reads the same GPUs as CUDA, and that ranks can be forked warm.

The rank server is the process that forks the ranks. They start "warm" if it has imported torch for
them, which works only while it has not initialised CUDA.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace

from tuner.command.launch import Launch, Python
from tuner.dispatch.node.rank_process import can_fork
from tuner.dispatch.trial.recorder import Recorder
from tuner.doctor.deep.testbed import Testbed
from tuner.doctor.finding import Finding
from tuner.logs.readings import Fact, Reader

_TOLERANCE_MIB = 256


class _HoldLog(Reader):
    """Reads what `trials.hold` prints: `used_mib` and `is_forked`."""

    def read(self, line: str) -> Iterator[Fact]:
        if line.startswith('[trials] {"event": "hold"'):
            yield from (Fact(*item) for item in json.loads(line.partition(" ")[2]).items())


def check_nvml(testbed: Testbed) -> Finding:
    """Checks that NVML and torch agree on the memory in use on each GPU."""
    gpus, device_mib = testbed.gpus, testbed.hardware().memory_mib
    if device_mib is None:
        return Finding("NVML", "skipped", "NVML reads GPUs")
    if any(gpu.is_numa_node for gpu in gpus):
        return Finding("NVML", "skipped", "torch's figure includes Linux's pages on these GPUs")
    by_nvml: list[float] = []
    # Each GPU holds another amount, so that reading the wrong one shows.
    share_mib = min(4 * _TOLERANCE_MIB, int(device_mib / 2 / len(gpus)))
    held = _hold(testbed, len(gpus), share_mib, lambda: by_nvml.extend(g.used_mib() for g in gpus))
    gpu, nvml_mib, torch_mib = max(
        zip(gpus, by_nvml, (float(each["used_mib"]) for each in held), strict=True),
        key=lambda readings: abs(readings[1] - readings[2]),
    )
    detail = f"on GPU {gpu.name} NVML reads {nvml_mib:,.0f} MiB in use and torch {torch_mib:,.0f}"
    detail += f", the widest gap of {len(gpus)} GPUs" if len(gpus) > 1 else ""
    figures = {"nvml_mib": nvml_mib, "torch_mib": torch_mib}
    if abs(nvml_mib - torch_mib) <= _TOLERANCE_MIB:
        return Finding("NVML", "ok", detail, figures=figures)
    fix = "Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or list the GPUs by UUID in CUDA_VISIBLE_DEVICES."
    return Finding("NVML", "error", detail, fix, figures)


def check_fork(testbed: Testbed) -> Finding:
    """Checks that a rank forked from the preloaded rank server can run a kernel.

    Call it after `check_nvml`, which has made the rank server use NVML too.
    """
    (held,) = _hold(testbed, 1, 1, lambda: None)
    if held["is_forked"]:
        loaded = "torch, DeepSpeed and NVML" if testbed.gpus else "torch and DeepSpeed"
        return Finding(
            "fork", "ok", f"a rank forked from a process with {loaded}, and ran a kernel"
        )
    detail = "ranks start cold, so each trial imports torch"
    if _starts_with_cuda(testbed):
        detail += ": CUDA is initialised as soon as Python starts"
        fix = "Look for a sitecustomize, a .pth file or an LD_PRELOAD that touches the GPU."
    else:
        detail += ": loading torch, DeepSpeed or NVML initialises CUDA"
        fix = "Trials only start later; their results hold. Please report this table."
    return Finding("fork", "warning", detail, fix)


def _starts_with_cuda(testbed: Testbed) -> bool:
    """True if a new Python has initialised CUDA before it imports torch or uses NVML."""
    code = f"from {can_fork.__module__} import can_fork; raise SystemExit(not can_fork())"
    testbed.gang.ranks_per_node = 1
    launch = Launch((Python(), "-P", "-c", code))
    return bool(Recorder(testbed.gang, testbed.request.spec.trial).run(launch))


def _hold(
    testbed: Testbed, count: int, share_mib: int, while_held: Callable[[], None]
) -> list[dict[str, float | str]]:
    """Runs `count` ranks, of which rank n allocates (n + 1) x `share_mib` MiB.

    Once all have, it calls `while_held` and stops them. Returns their reports, in rank order.
    """

    def all_hold(run: Recorder) -> bool:
        if is_held := all(run.found(Fact, rank) for rank in range(count)):
            while_held()
        return is_held

    command = (Python(), "-m", "trials.hold", testbed.request.device, str(share_mib))
    launch = replace(testbed.survey_launch, command=command, samples_memory=True)
    run = testbed.run(launch, count, _HoldLog, all_hold)
    return [{fact.column: fact.value for fact in run.found(Fact, rank)} for rank in range(count)]
