"""One rank of gpt13b on 32 GPUs, rehearsed, so that one card checks the models for a large job."""

from tuner.adapters.registry import problem_of_job
from tuner.adapters.specs import load_spec
from tuner.cost.cases import setting_of_job
from tuner.cost.plan import Plan
from tuner.doctor.deep.testbed import Testbed
from tuner.doctor.finding import Finding
from tuner.rehearsal.running import rehearse
from tuner.space.enumeration import enumerate_layouts
from tuner.spec.job import Job

CHECK = "rehearsal"
_GPUS, _PER_NODE = 32, 8
_SMALL = {"layers": 4, "hidden": 128, "heads": 4, "vocab": 512, "seq": 64}
_MOST_USED = 0.85  # of the limit, so that a model within its tolerance never fills the card
_MEMORY_TOLERANCE = 0.10
_FIX = "Give `tune plan` --rehearse, which does not rely on the models. Please report this table."


def check_rehearsal(testbed: Testbed) -> Finding:
    """Compares a rehearsed rank's peak with the prediction. On CPU the model is scaled down."""
    job, name = _job(testbed), "gpt13b" if testbed.gpus else "a small gpt13b"
    problem, setting = problem_of_job(job), setting_of_job(job)
    assert setting is not None
    alike = [x for x in enumerate_layouts(problem) if x.pp == 1 and x.zero != 2]  # in every rank
    plan = Plan.of(problem, setting, alike)
    has_room = plan.forecast.needed_mib <= _MOST_USED * plan.forecast.limit_mib
    if not has_room.any():
        return Finding(CHECK, "skipped", f"{name} on {_GPUS} should not fit this device")
    place = int(has_room.argmax())
    layout, predicted_mib = plan.layouts[place], float(plan.forecast.tensors.total[place])
    what = f"one rank of {name} on {_GPUS}, {layout}"
    (found,) = rehearse(job, [layout], testbed.gang)
    if found.mem_alloc_mib is None:
        fix = "A study goes on without rehearsals."
        return Finding(CHECK, "warning", f"{what}: {found.cause}", fix)
    miss = predicted_mib / found.mem_alloc_mib - 1
    detail = (
        f"{what}: {predicted_mib:,.0f} MiB for a rehearsed {found.mem_alloc_mib:,.0f} ({miss:+.0%})"
    )
    figures = {"predicted_mib": predicted_mib, "rehearsed_mib": found.mem_alloc_mib}
    if found.compute_s:
        step_s = float(plan.forecast.step_s[place])
        detail += f"; {step_s:#.3g} s a step, for {found.compute_s:#.3g} with no transfers"
        figures |= {"predicted_step_s": step_s, "rehearsed_compute_s": found.compute_s}
    if abs(miss) <= _MEMORY_TOLERANCE:
        return Finding(CHECK, "ok", detail, figures=figures)
    return Finding(CHECK, "warning", detail, _FIX, figures)


def _job(testbed: Testbed) -> Job:
    """gpt13b on nodes of this device."""
    spec = load_spec("gpt13b")
    assert spec.model is not None
    model = spec.model if testbed.gpus else spec.model.model_copy(update=_SMALL)
    spec = spec.model_copy(update={"model": model})
    hardware = testbed.hardware(_PER_NODE)
    return Job(spec=spec, gpus=_GPUS, device=testbed.request.device, hardware=hardware)
