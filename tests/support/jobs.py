"""Values for tests that need no cluster."""

from dataclasses import fields

from trials import arguments, config
from tuner.adapters.builtin.trainer import BuiltinTrainer
from tuner.adapters.specs import load_spec
from tuner.knobs.layout import CORE_BY_NAME, Layout
from tuner.knobs.switches import SWITCHES_BY_NAME
from tuner.records import Measurement, Outcome, Result
from tuner.spec.job import Hardware, Job
from tuner.spec.schema import Spec


def make_spec(preset="gpt-tiny", **changes):
    content = load_spec(preset).model_dump()
    for key, value in changes.items():
        content[key] = (content[key] or {}) | value if isinstance(value, dict) else value
    return Spec.model_validate(content)


def make_job(spec=None, gpus=4, per_node=None, python="python3", **request):
    hardware = Hardware(
        name="cpu",
        memory_mib=None,
        gpus_per_node=per_node or gpus,
        default_precision="fp32",
        python=python,
        software={"torch": "2.0"},
    )
    return Job(
        spec=spec or make_spec(), gpus=gpus, hardware=hardware, **{"device": "cpu"} | request
    )


def gpu_job(spec, gpus, device="A100", memory_mib=81050, per_node=8, **request):
    changes = {"name": device, "memory_mib": memory_mib, "default_precision": "bf16"}
    job = make_job(spec, gpus, per_node, device="cuda", **request)
    return job.model_copy(update={"hardware": job.hardware.model_copy(update=changes)})


def trainers_knobs(layout):
    """Those that the built-in trainer has."""
    knobs = CORE_BY_NAME | SWITCHES_BY_NAME
    return {field.name: layout[knobs[field.name]] for field in fields(config.Layout)}


def ran(step_s, tokens=1024, peak_mib=None, source="measured"):
    return Result(Outcome.OK, Measurement((step_s,), tokens, 5.0, peak_mib, peak_mib, source))


def trainers_shape(spec):
    """What the built-in trainer makes of the flags that the tuner gives it."""
    command = BuiltinTrainer().launch(make_job(spec, 1), Layout(), "export").command
    return arguments.parse(command[3:-4], 1).shape


def built_model(spec):
    from trials.models.transformer import Transformer  # few tests need torch

    return Transformer(trainers_shape(spec))
