"""A study's layout, for another trainer than the one that was measured."""

from collections.abc import Sequence

from tuner.errors import InputError
from tuner.space.enumeration import broken_rules
from tuner.space.layout import Layout
from tuner.spec.job import Job
from tuner.trainers.registry import problem_of_job
from tuner.trainers.specs import spec_of


def for_command(job: Job, layout: Layout, command: Sequence[str]) -> Job:
    """The command's model must be the study's, or be left to it."""
    spec = job.spec
    content = {"name": spec.name, "gbs": layout.gbs, "mp_across_nodes": spec.mp_across_nodes}
    model = {"model": spec.model.model_dump(exclude_defaults=True)} if spec.model else {}
    other = job.model_copy(update={"spec": spec_of(content | model, [], command, job.gpus)})
    if broken := broken_rules(layout, problem_of_job(other)):
        heading = f"{layout} is not valid for {other.spec.trainer_kind}. Choose another --trial."
        raise InputError("\n  ".join([heading, *broken]))
    return other
