"""The command of every trial that a search could run."""

import json
import os
import shlex
import sys
from pathlib import PurePath

import typer

from tuner.space.enumeration import baseline_of, enumerate_layouts
from tuner.spec.job import Hardware, Job, Request, node_size
from tuner.study.session import check_request
from tuner.trainers.outputs import unguarded_outputs
from tuner.trainers.registry import problem_of_job, trainer_of
from tuner.trainers.shell import speed_variables
from tuner.trainers.specs import cautions


def show_commands(request: Request, as_json: bool) -> None:
    """Prints each layout's trial command, the baseline first, without probing any device."""
    check_request(request)
    assumed = Hardware(
        name=request.device,
        memory_mib=None,
        gpus_per_node=node_size(request.gpus, request.gpus_per_node),
        default_precision="fp32" if request.device == "cpu" else "bf16",
        python=sys.executable,
        software={},
        shell=speed_variables(os.environ),
    )
    job = Job.of(request, assumed)
    problem, trainer = problem_of_job(job), trainer_of(job.spec)
    baseline = baseline_of(problem)
    baseline = baseline and baseline.effective()
    layouts = sorted(enumerate_layouts(problem), key=lambda layout: layout.effective() != baseline)
    typer.echo(
        f"{job.spec.trainer_kind}: {len(layouts)} layouts, with {assumed.gpus_per_node} devices to "
        f"a node. A search would run {job.spec.budget.trials} at most, each once for every rank.",
        err=True,
    )
    for notice in cautions(job.spec, job.gpus):
        typer.echo(notice, err=True)
    warned: set[str] = set()
    for layout in layouts:
        launch = trainer.launch(job, layout, "search")
        is_baseline = layout.effective() == baseline
        for output in unguarded_outputs(job, launch):
            if output.name not in warned:
                warned.add(output.name)
                typer.echo(output.warning, err=True)
        command = launch.spelled(PurePath("TRIAL"), sys.executable, local_rank="0")
        env = launch.chosen_env
        if as_json:
            line = {"layout": layout.as_dict(), "baseline": is_baseline, "command": command}
            typer.echo(json.dumps(line | {"env": env, "files": dict(launch.files)}))
        else:
            settings = [f"{name}={shlex.quote(value)}" for name, value in env.items()]
            typer.echo(f"# {layout}{' (baseline)' if is_baseline else ''}")
            typer.echo(" ".join([*settings, shlex.join(command)]))
