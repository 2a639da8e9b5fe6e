"""Running out of memory, on the device and under a cap, must fail in a way that is pruned.

A run is "pruned" if its failure is recognised as out of memory, so that a search would rule its
layout out. A cap is the limit on each rank's memory that `--memory` sets.
"""

import math
import time

from tuner.dispatch.node.gpus import first_occupant
from tuner.dispatch.trial.recorder import RunError
from tuner.doctor.deep.testbed import Testbed
from tuner.doctor.finding import Finding
from tuner.knobs.layout import Layout
from tuner.records import Outcome
from tuner.spec.models.model import Model

# Little state and many activations, so that memory follows the micro-batch.
_ON_GPU = Model(layers=8, hidden=1024, heads=16, vocab=4096, seq=1024)
_ON_CPU = Model(layers=4, hidden=128, heads=4, vocab=512, seq=256)
_RELEASE_S = 30.0


def check_out_of_memory(testbed: Testbed) -> Finding:
    """Checks that a layout too large for the GPU is pruned, and that its memory is freed."""
    check, device_mib = "out of memory", testbed.hardware().memory_mib
    if device_mib is None:
        return Finding(check, "skipped", "a CPU rank has no memory of its own but the cap")
    at_8, at_16 = (testbed.predict(_ON_GPU, _batch(mbs)).tensors.total[0] for mbs in (8, 16))
    mbs = math.ceil(2 * device_mib / ((at_16 - at_8) / 8))
    what = f"a layout that needs twice the GPU's {device_mib:,.0f} MiB"
    if not _is_pruned(testbed, _ON_GPU, _batch(mbs), None):
        fix = "Turn off what lets CUDA spill into host memory: layouts that do not fit will crawl."
        return Finding(check, "error", f"{what} trained", fix)
    deadline = time.monotonic() + _RELEASE_S
    while held := first_occupant(testbed.gpus[:1], testbed.request.spec.trial.gpu_in_use):
        if time.monotonic() > deadline:
            detail = f"{what} was pruned, but {_RELEASE_S:g} s later {held}"
            return Finding(check, "error", detail, "See with nvidia-smi what holds it.")
        time.sleep(0.2)
    return Finding(check, "ok", f"{what} was pruned, and its memory came back")


def check_cap(testbed: Testbed) -> Finding:
    """Checks that a run trains under a memory cap above its peak, and is pruned under one below."""
    model, layout = (_ON_GPU, _batch(4)) if testbed.gpus else (_ON_CPU, _batch(16))
    peak_mib = testbed.train(model, layout).reserved_mib
    above, below = round(1.5 * peak_mib), round(0.5 * peak_mib)
    what, figures = f"a run that peaks at {peak_mib:,.0f} MiB", {"peak_mib": peak_mib}
    fix = "Do not rely on --memory here."
    if _is_pruned(testbed, model, layout, above):
        return Finding("memory cap", "error", f"{what} failed under {above:,} MiB", fix, figures)
    if not _is_pruned(testbed, model, layout, below):
        return Finding("memory cap", "error", f"{what} trained under {below:,} MiB", fix, figures)
    detail = f"{what} trained under a cap of {above:,}, and was pruned under {below:,}"
    return Finding("memory cap", "ok", detail, figures=figures)


def _batch(mbs: int) -> Layout:
    """A layout of one rank, whose step is a single micro-batch of `mbs` samples."""
    return Layout(gbs=mbs, mbs=mbs)


def _is_pruned(testbed: Testbed, model: Model, layout: Layout, cap_mib: float | None) -> bool:
    """Returns True if the run is out of memory and False if it trains. Other failures raise."""
    try:
        testbed.train(model, layout, cap_mib=cap_mib)
    except RunError as error:
        if error.outcome is not (Outcome.OOM_DEVICE if testbed.gpus else Outcome.OOM_HOST):
            raise
        return True
    return False
