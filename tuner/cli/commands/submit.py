"""The command that runs a study as a scheduler's job."""

import json
import shlex
from pathlib import Path
from typing import Any, Literal

import typer

from tuner.api.declaring import SCHEDULER
from tuner.api.options import COMMAND, RunOptions, duration_s, lower
from tuner.cli.display.console import write_new
from tuner.cli.options import TakesCommand, given
from tuner.errors import InputError


class Submit(TakesCommand):
    """`submit`, which hands the arguments that it does not know to `run`."""

    allow_extra_args = ignore_unknown_options = True

    def listed_params(self, ctx: Any) -> list[Any]:
        """Its own options, and those of `run` that a job can have."""
        of_run = ctx.find_root().command.commands["run"].params
        handed_on = [each for each in of_run if each.name not in ("address", "dry_run")]
        *own, help_option = self.get_params(ctx)
        return [*own, *handed_on, help_option]


def _walltime_s(text: str) -> float:
    if text.strip().isdecimal():
        raise ValueError(f"{text} has no unit. Write {text}m for minutes")
    return duration_s(text)


def submit(
    context: typer.Context,
    command: tuple[str, ...] = COMMAND,
    scheduler: Literal["slurm", "pbs", "sge"] = SCHEDULER.option(
        "NAME",
        "Write the job for `slurm`, `pbs` or `sge`. Only Slurm's is submitted; the others are "
        "printed. Default: slurm.",
        default="slurm",
        parse=lower,
    ),
    nodes: int | None = SCHEDULER.count(
        "Ask for this many nodes. Without --gpus-per-node, one trial is spread over them. "
        "Default: what one trial needs, times --parallel.",
        2**20,
    ),
    walltime: float | None = SCHEDULER.option(
        "DURATION",
        "Limit the job's time, as in 2h or 1:30:00. Default: the study's time budget and five "
        "minutes, else the scheduler's.",
        parse=_walltime_s,
    ),
    partition: str | None = SCHEDULER.option(
        "NAME", "Submit to this partition or queue.", "--partition", "--queue"
    ),
    account: str | None = SCHEDULER.option("NAME", "Charge this account or project."),
    directive: tuple[str, ...] = SCHEDULER.repeated(
        "TEXT", "Add a directive, as in --directive=--qos=high. May be repeated."
    ),
    only_print: bool = SCHEDULER.flag("Print the job, and submit nothing.", "--print", "--dry-run"),
    output: Path | None = SCHEDULER.option(
        "FILE", "Write the job to a new file, and submit nothing.", "--output", "-o"
    ),
) -> None:
    """Run a study as a batch job.

    The job calls `tune run` with your arguments. Its script and its log go to jobs/ in the study.
    """
    from tuner.api.loading import request_of
    from tuner.cli.display.activity import showing
    from tuner.export.job import SchedulerRequest, job_script, submit_to_slurm
    from tuner.study.session import check_request

    words = [*context.args, *(["--", *command] if command else [])]
    program: Any = context.find_root().command
    of_run = program.commands["run"].make_context("submit", list(words), parent=context.parent)
    # The job asks for the trainer's verdicts itself.
    with showing("reading the job") as activity:
        request, folder = request_of(given(of_run, RunOptions), activity.say)
    if request.address:
        raise InputError("--address: a job starts a Ray of its own. Use `tune run`, or remove it.")
    check_request(request, is_elsewhere=True)
    folder.refuse_if_taken()
    if captured := request.spec.command.captured:  # no job runs the script again
        own = [word for word in context.args if word not in ("--capture", "--allow-network")]
        words = [*own, "--study", str(folder.path), "--", *captured]
    is_submitted = scheduler == "slurm" and not (output or only_print)
    wanted = SchedulerRequest(
        scheduler, nodes, walltime, partition, account, directive, is_submitted
    )
    script = job_script(wanted, request, folder, words)
    if output:
        write_new(output, script)
    elif not is_submitted:
        typer.echo(script, nl=False)
    else:
        job, log = submit_to_slurm(script, folder)
        if of_run.params["as_json"]:
            typer.echo(json.dumps({"job": job, "study": str(folder.path), "log": str(log)}))
        else:
            typer.echo(f"Submitted Slurm job {job}. Its log is {log}")
            typer.echo(f"Watch it with: tune status {shlex.quote(str(folder.path))}")
