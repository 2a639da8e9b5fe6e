"""Whether new trials could be ranked beside a study's old ones."""

import shlex

from tuner.errors import InputError
from tuner.spec.job import Job, Request
from tuner.store.folder import StudyFolder


def as_begun(request: Request, stored: Job) -> Request:
    """A study from before launchers were recorded goes on as its earlier trials ran."""
    spec, before = request.spec, stored.spec
    if not (spec.trainer and before.trainer) or before.trainer.launcher:
        return request
    env = {k: v for k, v in spec.env.items() if k in before.env or not k.startswith("ACCELERATE_")}
    trainer = spec.trainer.model_copy(update={"launcher": None})
    spec = spec.model_copy(update={"trainer": trainer, "env": env})
    return request.model_copy(update={"spec": spec})


def refuse_changes(folder: StudyFolder, stored: Job, new: Job) -> None:
    """Knobs, budget, limits and sampler may change."""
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
    spec = job.spec
    model = spec.model.model_dump() | {"ffn": spec.model.ffn_size} if spec.model else {}
    trainer = spec.trainer
    launcher = dict(trainer.launcher or ()) if trainer else {}
    for name in ("gpu_ids", "dropped"):  # other GPUs of the same kind are like other nodes
        launcher.pop(name, None)
    return {
        "the trainer": spec.trainer_kind,
        "its command": trainer and shlex.join([*trainer.prefix, *trainer.command]),
        **{f"its launcher's {name}": value for name, value in launcher.items()},
        "trainer.directory": trainer and trainer.directory,
        "trainer.trial_args": trainer and shlex.join(trainer.trial_args),
        "trainer.step_time": trainer and trainer.step_time,
        "trial.real_data": spec.trial.real_data and spec.training.data,
        "its DeepSpeed JSON": trainer and trainer.deepspeed_json,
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
