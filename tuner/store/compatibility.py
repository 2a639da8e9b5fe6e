"""Whether new trials could be ranked beside a study's old ones."""

import shlex

from tuner.errors import InputError
from tuner.spec.job import Job, Request
from tuner.spec.schema import NEEDS_PROBE, STATES_MODEL, Spec
from tuner.store.folder import StudyFolder
from tuner.store.migration import keep_a_bare_launcher

_READING = {"present", "features", "sizes", "notices", "resolved", "fsdp_json"}
_READING |= {"switches", "offered", "unmodelled"}


def as_begun(request: Request, stored: Job) -> Request:
    """Returns the request without the settings that the study's `stored` job did not have.

    These are new knobs, and all that a later tune or a trainer's answer reads otherwise from the
    same command, such as its launcher. With them, new trials would not compare with the old.
    """
    spec, before = request.spec, stored.spec
    if not (spec.trainer and before.trainer):
        return request
    later = dict(spec.knobs).keys() - dict(before.knobs).keys()
    content = spec.model_dump(exclude={"knobs": later})
    now, then = spec.trainer, before.trainer
    if now.command == then.command and now.config_digest == then.config_digest:
        content["trainer"] |= then.model_dump(include=_READING)
        content["trainer"]["features"] += tuple({NEEDS_PROBE} & {*now.features} - {*then.features})
        if STATES_MODEL in (*now.features, *then.features) and _are_alike(spec, before):
            content["model"] = before.model
    if then.captured and not now.captured:  # a job is given the command, and not the script
        content["trainer"] |= then.model_dump(include={"captured", "captured_from"})
    keep_a_bare_launcher(content, before)
    return request.model_copy(update={"spec": Spec.model_validate(content)})


def _are_alike(one: Spec, other: Spec) -> bool:
    """True unless both specs have a model, and the two differ in their plainest sizes."""
    sizes = ("layers", "hidden", "heads", "seq")
    models = (each.model for each in (one, other) if each.model)
    return len({tuple(getattr(model, name) for name in sizes) for model in models}) < 2


def refuse_changes(folder: StudyFolder, stored: Job, new: Job) -> None:
    """Raises `InputError` if the new job's trials would not compare with the stored job's.

    Knobs, budget, limits and sampler may change.
    """
    before, now = _conditions(stored), _conditions(new)
    if set(stored.spec.gbs) <= set(new.spec.gbs):
        now["gbs"] = before["gbs"]  # more batch sizes are a wider space
    changes = [
        f"  {name}: was {before.get(name, 'not set')}, now {now.get(name, 'not set')}"
        for name in before | now
        if before.get(name) != now.get(name)
    ]
    if changes:
        heading = f"{folder.path} was measured under other conditions:"
        fix = "Change them back to continue it, or start a new study with --study DIR."
        raise InputError("\n".join([heading, *changes, fix]))


def _conditions(job: Job) -> dict[str, object]:
    """The settings that must stay the same in a study, by the names that an error gives them."""
    spec = job.spec
    model = spec.model.model_dump() | {"ffn": spec.model.ffn_size} if spec.model else {}
    trainer = spec.command
    # Other GPUs of the same kind are like other nodes.
    launcher = trainer.launcher.model_dump(exclude={"gpu_ids", "dropped"})
    return {
        "the trainer": spec.trainer_kind,
        "its command": shlex.join([*trainer.prefix, *trainer.command]),
        **{f"its launcher's {name}": value for name, value in launcher.items()},
        "trainer.directory": trainer.directory,
        "trainer.trial_args": shlex.join(trainer.trial_args),
        "trainer.step_time": trainer.step_time,
        "trial.real_data": spec.trial.real_data and spec.training.data,
        "the digest of its config file": trainer.config_digest,
        "its DeepSpeed JSON": trainer.deepspeed_json,
        **{f"model.{name}": value for name, value in model.items()},
        "gbs": ", ".join(map(str, sorted(set(spec.gbs)))),
        "--gpus": job.gpus,
        "--device": job.device,
        "--memory": f"{job.memory_mib:g} MiB" if job.memory_mib else "no cap",
        "precision": job.precision,
        "device": job.hardware.name,
        "GPUs per node": job.hardware.gpus_per_node,
        **{f"env.{name}": value for name, value in spec.env.items()},
    }
