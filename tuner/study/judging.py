"""Has the trainer's own checks judge each candidate layout, before any gets devices."""

import os
import re
import sys
from collections import defaultdict
from pathlib import Path, PurePath

from tuner.cost.cases import setting_of_job
from tuner.cost.plan import Plan
from tuner.knobs.layout import Layout
from tuner.space.enumeration import baseline_of, enumerate_layouts
from tuner.spec.job import Hardware, Job, Request, node_size
from tuner.spec.schema import Spec
from tuner.trainers.asking import JUDGE_S, Candidate, ask
from tuner.trainers.command import CommandLine, split_command
from tuner.trainers.context import command_of
from tuner.trainers.launch import Launch
from tuner.trainers.registry import problem_of_job, trainer_named
from tuner.trainers.secrets import revealed
from tuner.trainers.shell import speed_variables
from tuner.trainers.specs import ASKED, Notify

MOST_CANDIDATES = 4000  # the likeliest; about as many as Megatron judges in the time allowed
_LONGEST_REASON = 300


def assumed_job(request: Request) -> Job:
    """The request on the hardware that it most likely gets, without probing any device."""
    assumed = Hardware(
        name=request.device,
        memory_mib=None,
        gpus_per_node=node_size(request.gpus, request.gpus_per_node),
        default_precision="fp32" if request.device == "cpu" else "bf16",
        python=sys.executable,
        software={},
        shell=speed_variables(os.environ),
    )
    return Job.of(request, assumed)


def likeliest_first(job: Job) -> list[Layout]:
    """The job's layouts: the baseline, then the others as the cost models rank them, if any."""
    problem, setting = problem_of_job(job), setting_of_job(job)
    layouts = Plan.of(problem, setting).layouts if setting else enumerate_layouts(problem)
    baseline = baseline_of(problem)
    return sorted(layouts, key=lambda layout: layout != baseline)


def judged(request: Request, notify: Notify) -> Spec:
    """The spec without the layouts that the trainer rejects, if it has answered and can judge."""
    spec, gpus = request.spec, request.gpus
    if spec.trainer is None or ASKED not in spec.trainer.features:
        return spec
    trainer, command = trainer_named(spec.trainer.kind), command_of(spec)
    if not trainer.judges(spec):
        return spec
    job = assumed_job(request)
    layouts, baseline = likeliest_first(job), baseline_of(problem_of_job(job))
    launches = [trainer.launch(job, layout, "search") for layout in layouts[:MOST_CANDIDATES]]
    assert command.launcher is not None
    # Its own command is checked on its own ranks, and each candidate on those of the search.
    ranks, directory = command.sizes.get("ranks", gpus), Path(command.directory)
    line = CommandLine(
        spec.env, command.prefix, command.command, command.launcher, ranks, directory
    )
    question = trainer.question(line)
    assert question is not None
    notify(f"The trainer's own checks judge {len(layouts):,} layouts, for {JUDGE_S} s at most")
    verdicts = ask(line, question, [_candidate(launch, gpus) for launch in launches]).facts
    rejected = defaultdict(list)
    for number, layout in enumerate(layouts):
        if reason := verdicts.get(f"verdict {number}"):
            kind = re.sub(r"\d+", "N", reason[:_LONGEST_REASON])
            rejected[kind].append(str(layout.effective()))
    count = sum(map(len, rejected.values()))
    if (baseline and verdicts.get("verdict 0")) or count == len(layouts):
        notify(f"They reject your own layout too, so they are not trusted: {verdicts['verdict 0']}")
        return spec
    if unjudged := len(layouts) - sum(name.startswith("verdict") for name in verdicts):
        notify(f"{unjudged:,} layouts were not judged. A trial will show if one is invalid")
    if rejected:
        commonest = max(rejected, key=lambda reason: len(rejected[reason]))
        notify(f"They reject {count:,}, which are left out. The commonest reason: {commonest}")
    changed = command.model_copy(update={"rejected": {k: tuple(v) for k, v in rejected.items()}})
    return spec.model_copy(update={"trainer": changed})


def _candidate(launch: Launch, gpus: int) -> Candidate:
    """A launch's flags and variables, as the hook takes them."""
    words = launch.spelled(PurePath(), sys.executable)[len(launch.prefix) :]
    flags = [revealed(str(word), os.environ) for word in split_command(words)[1].words]
    env = {name: revealed(value, os.environ) for name, value in launch.env.items()}
    return flags, env | {"WORLD_SIZE": str(gpus)}
