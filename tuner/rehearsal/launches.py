"""Which jobs and layouts can be rehearsed, and how a trial's launch becomes a rehearsal's."""

from collections.abc import Sequence
from dataclasses import replace
from string import Template

from tuner.adapters.base import Rehearsing
from tuner.adapters.context import warmup_steps
from tuner.adapters.registry import trainer_of
from tuner.command.launch import Instruments, Launch
from tuner.cost.arrays import LayoutColumns
from tuner.cost.cases import setting_of_job
from tuner.cost.engines import engine_of
from tuner.cost.stages import Stages
from tuner.knobs.layout import Layout
from tuner.spec.job import Job
from tuner.spec.schema import Spec

_TIMED_STEPS = 2  # after the warm-up; a pair, where steps are shortened
_FEW_SHARDS = 4  # with more, a shard of the gradients is a small part of the peak
_NO_PORT = "-1"  # should the probe not load, a real rendezvous fails at once and opens nothing


def why_not(spec: Spec) -> str | None:
    """The reason that no layout of this spec can be rehearsed, if there is one."""
    if spec.container:
        return "a Pyxis container's ranks start only together, as one job step"
    return rehearsing(spec).refusal


def why_not_layout(spec: Spec, layout: Layout) -> str | None:
    """The reason that this layout cannot be rehearsed although others can, if there is one."""
    return rehearsing(spec).why_not(layout)


def is_trusted(spec: Spec) -> bool:
    """False if the trainer's rehearsals may rule nothing out."""
    return rehearsing(spec).is_trusted


def rehearsing(spec: Spec) -> Rehearsing:
    """How the spec's trainer is rehearsed."""
    return trainer_of(spec).rehearsing(spec)


def fullest_ranks(job: Job, layout: Layout) -> list[int]:
    """The ranks that may be the fullest: those of both end stages, and of the one of most layers.

    Every trainer here numbers its ranks with mp varying fastest, and the stage slowest.
    """
    stages = {0, layout.pp - 1}
    if layout.pp > 2 and (setting := setting_of_job(job)):
        found = Stages.of(setting.model, engine_of(setting), LayoutColumns.of([layout]))
        stages |= {int(stage) for stage in found.index[:, 0]}
    count, replicas = layout.dp * layout.cp, [0]
    is_deepspeed = not job.spec.trainer or trainer_of(job.spec).engine(job.spec) == "deepspeed"
    if layout.zero == 2 and is_deepspeed:
        # A rank keeps gradients from when the backward pass reaches its shard, so ranks differ.
        replicas = list(range(count)) if count <= _FEW_SHARDS else [0, count - 1]
    return [(stage * count + each) * layout.mp for stage in sorted(stages) for each in replicas]


def rehearsal_launch(job: Job, layout: Layout, rank: int) -> Launch:
    """A search trial's launch, guards and all, cut to a few steps and run alone as `rank`."""
    limits = job.spec.trial.model_copy(update={"steps": _TIMED_STEPS, "max_steps": _TIMED_STEPS})
    brief = job.model_copy(update={"spec": job.spec.model_copy(update={"trial": limits})})
    launch, faked = trainer_of(job.spec).launch(brief, layout, "search"), rehearsing(job.spec).faked
    if faked:
        launch = faked(launch, warmup_steps(job.spec, layout) + _TIMED_STEPS)
    if launch.probe is not None:  # a trainer that needs none reports its own peaks
        group: Instruments = {} if faked else {"fake_group": {}}
        launch = replace(launch, probe={"peaks": {"device": job.device}, **group, **launch.probe})
    return _as_rank(launch, job, rank)


def shared_part(launches: Sequence[Launch]) -> Launch:
    """What a rank server needs before it forks these launches: environment, preload and hold."""
    first = launches[0]
    env = {k: v for k, v in first.env.items() if all(x.env.get(k) == v for x in launches)}
    secrets = tuple(dict.fromkeys(name for x in launches for name in x.needed_secrets))
    shared = replace(first, command=(), env=env, files={}, probe=None, secrets=secrets)
    return replace(shared, samples_memory=False)  # a lone rank reports its own peak


def _as_rank(launch: Launch, job: Job, rank: int) -> Launch:
    """The launch with the variables of `rank` in the whole job, whichever device it gets."""
    each = job.hardware.gpus_per_node
    place = {
        "RANK": rank,
        "GROUP_RANK": rank // each,
        "WORLD_SIZE": job.gpus,
        "GROUP_WORLD_SIZE": job.nodes,
        "LOCAL_WORLD_SIZE": each,
        "LOCAL_SIZE": each,
        "MASTER_PORT": _NO_PORT,
    }
    own_device = {}
    if job.spec.trainer:  # it must be its node's main process, or it would wait for that one
        place["LOCAL_RANK"], own_device = 0, {"CUDA_VISIBLE_DEVICES": "$own_gpu"}
    rank_env = {k: Template(text).safe_substitute(place) for k, text in launch.rank_env.items()}
    rank_env |= {name: str(value) for name, value in place.items()} | own_device
    return replace(launch, command=tuple(launch.words("0")), rank_argument=None, rank_env=rank_env)
