"""The cost models against real runs. They are only a prior, so a miss is a warning."""

from collections.abc import Mapping

from tuner.doctor.deep.testbed import Testbed
from tuner.doctor.finding import Finding
from tuner.knobs.layout import Layout
from tuner.spec.models.model import Model

_GPT = Model(layers=12, hidden=1024, heads=16, vocab=50257, seq=1024, dropout=0.1)
_LLAMA = Model(
    arch="llama", layers=4, hidden=2048, heads=16, kv_heads=4, ffn=5632, vocab=32000, seq=2048
)
_MOE = Model(arch="llama", layers=4, hidden=1024, heads=8, ffn=2048, vocab=32000, seq=1024)
_MOE = _MOE.model_copy(update={"experts": 8})
_SMALL = {"layers": 4, "hidden": 256, "heads": 4, "ffn": 512, "vocab": 2048, "seq": 128}
_MICRO_BATCHES = 4
_MEMORY_TOLERANCE = 0.10
_TIME_FACTOR = 2.0
_FIX = "A search still finds the best layout, in more trials. Please report this table."


def shapes(testbed: Testbed) -> Mapping[str, Model]:
    """Returns the models whose predictions are checked, by name. On CPU they are scaled down."""
    models = {"GPT": _GPT, "Llama": _LLAMA, "MoE": _MOE}
    if testbed.gpus:
        return models
    return {name: model.model_copy(update=_SMALL) for name, model in models.items()}


def check_prediction(check: str, testbed: Testbed, model: Model) -> Finding:
    """Trains a model, and compares its peak memory and step time with the predictions.

    `check` is the name of the finding's row in the report.
    """
    layout = _layout(testbed, model)
    forecast, run = testbed.predict(model, layout), testbed.train(model, layout, steps=6)
    peak_mib, step_s = float(forecast.tensors.total[0]), float(forecast.step_s[0])
    memory_error, time_ratio = peak_mib / run.allocated_mib - 1, step_s / run.step_s
    detail = (
        f"at mbs {layout.mbs}, {peak_mib:,.0f} MiB for a measured {run.allocated_mib:,.0f} "
        f"({memory_error:+.0%}); {step_s:#.3g} s a step for {run.step_s:#.3g} "
        f"({time_ratio - 1:+.0%})"
    )
    figures = {
        "predicted_mib": peak_mib,
        "measured_mib": run.allocated_mib,
        "predicted_reserved_mib": float(forecast.needed_mib[0]),
        "measured_reserved_mib": run.reserved_mib,
        "predicted_step_s": step_s,
        "measured_step_s": run.step_s,
    }
    if abs(memory_error) <= _MEMORY_TOLERANCE and 1 / _TIME_FACTOR <= time_ratio <= _TIME_FACTOR:
        return Finding(check, "ok", detail, figures=figures)
    return Finding(check, "warning", detail, _FIX, figures)


def _layout(testbed: Testbed, model: Model) -> Layout:
    """Picks the largest micro-batch predicted to leave half of the GPU free, or else 1."""
    layouts = [Layout(mbs=mbs, gbs=_MICRO_BATCHES * mbs) for mbs in (16, 8, 4, 2, 1)]
    half_mib = (testbed.hardware().memory_mib or 0) / 2
    fitting = (x for x in layouts if testbed.predict(model, x).needed_mib[0] <= half_mib)
    return next(fitting, layouts[-1])
