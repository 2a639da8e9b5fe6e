"""A study's layouts, for another trainer or build than the one that was measured."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tuner.adapters.registry import problem_of_job
from tuner.adapters.specs import spec_of
from tuner.command.hiding import without_secrets
from tuner.errors import InputError
from tuner.knobs.layout import Layout
from tuner.knobs.switches import SWITCHES
from tuner.space.enumeration import broken_rules
from tuner.space.switching import Switches
from tuner.spec.document import Document
from tuner.spec.job import Job, Request
from tuner.spec.schema import Spec
from tuner.spec.validation import validated


def for_command(job: Job, layout: Layout, command: Sequence[str]) -> Job:
    """The job with another trainer's command, which must be able to run the layout.

    The command must describe the study's model, or leave the model to the study.
    """
    spec = job.spec
    content = {"name": spec.name, "gbs": layout.gbs, "mp_across_nodes": spec.mp_across_nodes}
    model = {"model": spec.model.model_dump(exclude_defaults=True)} if spec.model else {}
    other = job.model_copy(update={"spec": spec_of(content | model, [], command, job.gpus)})
    problem = problem_of_job(other)
    lacking = dict(layout.own).keys() - spec.own_knobs - {k.name for k in problem.trainers_knobs}
    layout = carried_over(layout, other)
    if broken := [*broken_rules(layout, problem), *(f"It has no {name}." for name in lacking)]:
        heading = f"{layout} is not valid for {other.spec.trainer_kind}. Choose another --trial."
        raise InputError("\n  ".join([heading, *broken]))
    return other


def carried_over(layout: Layout, job: Job) -> Layout:
    """Another study's layout for this job, whose command keeps the switches that it has on."""
    problem = problem_of_job(job)
    switches = Switches(problem)
    kept = switches.with_bundle(layout, switches.users) or layout
    own = Layout.of(kept.as_dict() | layout.as_dict(), switches.knobs).own
    return layout.with_own((*switches.structure(layout).own, *own))


def request_to_rerun(
    job: Job, layouts: Sequence[Layout], env: Mapping[str, str], command: Sequence[str]
) -> Request:
    """A request to measure only these layouts again, with added variables or a new command."""
    spec = job.spec
    content = spec.model_dump(exclude_defaults=True, exclude={"trainer", "baseline", "budget"})
    content |= {
        "env": spec.env | dict(env),
        "baseline": None,
        "layouts": [_named(layout, spec) for layout in layouts],
        "budget": {"trials": 2 * len(layouts)},  # a trial that fails by chance is tried again
    }
    if command:
        kept = {"trial_args", "may_write", "sandbox", "step_time"}
        section = spec.command.model_dump(include=kept, exclude_defaults=True)
        new_spec = spec_of(content | {"trainer": section}, [], command, job.gpus)
    else:
        stored = content | {"trainer": spec.trainer}
        new_spec = without_secrets(validated(Spec, stored, [Document(Path("--env"))]))
    changes = {"spec": new_spec, "sampler": "grid", "warm_start": ()}
    fields = {name: getattr(job, name) for name in Request.model_fields}
    return Request(**fields | changes | {"gpus_per_node": job.hardware.gpus_per_node})


def _named(layout: Layout, spec: Spec) -> dict[str, object]:
    """The layout as a spec's `layouts` has it."""
    on = spec.command.switches
    values = {k.name: k.values[0] for k in SWITCHES if k.name in on} | layout.as_dict()
    own = {name: values.pop(name) for name in spec.own_knobs if name in values}
    return {**values, "own": own}
