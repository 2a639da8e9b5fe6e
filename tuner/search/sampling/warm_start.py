"""Turns imported runs into layouts and results that a job's sampler can learn from.

An imported run was measured outside this study. An own knob is one outside tune's core knobs; a run
states it as `name=value` in its `own` column.
"""

import re
from collections.abc import Sequence

from tuner.cost.cases import profile_of_row
from tuner.knobs.knob import Knob
from tuner.knobs.layout import Layout
from tuner.records import Measurement, Outcome, Result
from tuner.spec.job import Job
from tuner.tables.rows import Run

_SAME_SIZE = 0.15  # "13B" is rounded, and may leave out the embeddings


def layout_in(run: Run, job: Job, own_knobs: Sequence[Knob]) -> Layout | None:
    """Returns an imported run's layout, if the job can learn from that run.

    It cannot if the run's status is in doubt, or it states too little, or another device, trainer,
    precision or model. The sequence length and the number of devices may differ. A knob that the
    run leaves out is off.
    """
    others = (run.mp or 1) * (run.pp or 1) * (run.cp or 1)
    dp = run.dp or (run.gpus or 0) // others
    if not (run.status and run.mbs and run.gbs and dp and _is_alike(run, job)):
        return None
    layout, words = Layout.of(run.knob_values() | {"dp": dp}).effective(), run.own.split()
    for knob in own_knobs:
        stated = (value for value in knob.values if f"{knob.name}={value}" in words)
        layout = layout.with_value(knob, next(stated, knob.default))
    return layout


def result_of(run: Run, tokens_per_sample: int) -> Result:
    """Converts an imported run to a trial's result.

    `tokens_per_sample` turns its global batch size into the tokens of a step.
    """
    if not (run.has_run and run.step_s and run.gbs):
        return Result(Outcome.OOM_DEVICE if run.status == "oom" else Outcome.UNKNOWN)
    peaks = run.mem_alloc_mib, run.mem_reserved_mib
    measurement = Measurement((run.step_s,), run.gbs * tokens_per_sample, None, *peaks, "imported")
    return Result(Outcome.OK, measurement)


def _is_alike(run: Run, job: Job) -> bool:
    """True if nothing that the run states of device, precision, trainer or model is different."""
    model, device = job.spec.model, profile_of_row(run)
    if run.gpu not in ("", job.hardware.name) and (device and device.name) != job.profile.name:
        return False
    if run.precision not in (None, job.precision):
        return False
    if run.framework.lower() not in ("", job.spec.trainer_kind):
        return False
    if model is None:
        return True
    if size := re.fullmatch(r"(?i)(\d+(?:\.\d+)?) ?([BM])", run.model):
        parameters = float(size[1]) * (1e9 if size[2] in "Bb" else 1e6)
        if abs(parameters / model.parameters - 1) > _SAME_SIZE:
            return False
    shape = ("arch", "layers", "hidden", "heads", "experts")
    return all(getattr(run, name) in (None, getattr(model, name)) for name in shape)
