"""Which checks `tune doctor --deep` runs, and in what order."""

import sys
from collections.abc import Callable, Iterator
from functools import partial

from tuner.dispatch.trial.recorder import RunError
from tuner.doctor.checks import check_this_machine
from tuner.doctor.deep.driver import check_fork, check_nvml
from tuner.doctor.deep.losses import PAIRS, Reference, check_link
from tuner.doctor.deep.memory import check_cap, check_out_of_memory
from tuner.doctor.deep.predictions import check_prediction, shapes
from tuner.doctor.deep.rehearsal import check_rehearsal
from tuner.doctor.deep.testbed import Testbed, open_testbed
from tuner.doctor.finding import Finding
from tuner.doctor.gpus import local_gpus
from tuner.doctor.installation import INSTALL_TRAIN, check_packages, missing_for_training
from tuner.errors import InputError
from tuner.records import Outcome
from tuner.spec.job import Request

_FIX = "A trial would fail in the same way. If the cause is not yours, please report this table."


def examine_deeply(request: Request, *, may_use_cpu: bool) -> Iterator[Finding]:
    """Runs the checks of `tune doctor --deep`. `may_use_cpu` allows CPU if there is no GPU."""
    yield from check_packages(needs_ray=False)
    is_healthy = True
    for finding in check_this_machine(request, sys.executable):
        is_healthy &= finding.level != "error"
        yield finding
    if not is_healthy:
        yield Finding("training", "skipped", "nothing is trained until that is fixed")
        return
    gpus = local_gpus() if request.device == "cuda" else []
    if missing := missing_for_training():
        yield Finding("training", "error", f"--deep needs {' and '.join(missing)}", INSTALL_TRAIN)
    elif request.device == "cuda" and not (gpus or may_use_cpu):
        yield Finding("training", "error", "there is no GPU to train on", "Give --device cpu.")
    else:
        request = request.model_copy(update={"device": "cuda" if gpus else "cpu"})
        try:
            with open_testbed(request, gpus) as testbed:
                yield from _run_checks(testbed)
        except InputError as error:
            yield _failed("training", error)


def _run_checks(testbed: Testbed) -> Iterator[Finding]:
    """Runs each training check in turn. A failed run becomes a finding, and a hang ends them."""
    yield _describe_rates(testbed)
    reference = Reference.train(testbed)
    yield reference.check()
    checks: dict[str, Callable[[], Finding]] = {
        "bf16": partial(reference.check_precision, "bf16"),
        "fp16": partial(reference.check_precision, "fp16"),
        "out of memory": partial(check_out_of_memory, testbed),
        "memory cap": partial(check_cap, testbed),
        "NVML": partial(check_nvml, testbed),
        "fork": partial(check_fork, testbed),
    }
    for name, model in shapes(testbed).items():
        check = f"predicted {name}"
        checks[check] = partial(check_prediction, check, testbed, model)
    checks["rehearsal"] = partial(check_rehearsal, testbed)
    backend = "NCCL" if testbed.gpus else "gloo"
    checks[backend] = partial(check_link, backend, testbed)
    if len(testbed.gpus) != 1 or not testbed.gpus[0].is_exclusive:
        for name, layout in PAIRS.items():
            checks[f"{backend} {name}"] = partial(reference.compare, f"{backend} {name}", layout)
    for check, run in checks.items():
        try:
            yield run()
        except InputError as error:
            yield _failed(check, error)
            # The next check would hang as long.
            if isinstance(error, RunError) and error.outcome is Outcome.HANG_TIMEOUT:
                yield Finding("training", "skipped", "no check is run after a hang")
                return


def _describe_rates(testbed: Testbed) -> Finding:
    """Reports the first device's measured TFLOP/s and memory bandwidth."""
    device, rates = testbed.hardware(), testbed.found.rates
    tflops, gb_s = rates["matmul_tflops"], rates["memory_gb_s"]
    rate = f"{tflops:,.0f}" if tflops >= 100 else f"{tflops:.2g}"
    detail = f"{device.name}: {rate} TFLOP/s in {device.default_precision}, {gb_s:,.0f} GB/s"
    if device.memory_mib:
        detail += f", {device.memory_mib:,.0f} MiB, of which CUDA takes {device.context_mib:,.0f}"
    return Finding("rates", "ok", detail, figures=dict(rates))


def _failed(check: str, error: InputError) -> Finding:
    outcome = f"{error.outcome}: " if isinstance(error, RunError) else ""
    return Finding(check, "error", f"{outcome}{error}", _FIX)
