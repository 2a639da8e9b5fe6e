"""The command that runs a study as a scheduler's job."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from tuner.cli import options
from tuner.cli.display.prose import notify
from tuner.cli.options import SCHEDULER, count, option
from tuner.errors import InputError

if TYPE_CHECKING:
    from tuner.spec.job import Request
    from tuner.store.folder import StudyFolder


class Submit(options.TakesCommand):
    """`submit`, which hands the arguments that it does not know to `run`."""

    allow_extra_args = ignore_unknown_options = True

    def listed_params(self, ctx: Any) -> list[Any]:
        """Its own options, and those of `run` that a job can have."""
        of_run = ctx.find_root().command.commands["run"].params
        handed_on = [each for each in of_run if each.name not in ("address", "dry_run")]
        *own, help_option = self.get_params(ctx)
        return [*own, *handed_on, help_option]


def submit(
    context: typer.Context,
    scheduler: Annotated[
        Literal["slurm", "pbs", "sge"],
        option(
            SCHEDULER,
            "NAME",
            "Write the job for `slurm`, `pbs` or `sge`. Only Slurm's is submitted; the others are "
            "printed. Default: slurm.",
            case_sensitive=False,
        ),
    ] = "slurm",
    nodes: Annotated[
        int | None,
        count(
            SCHEDULER,
            "Ask for this many nodes. Without --gpus-per-node, one trial is spread over them. "
            "Default: what one trial needs, times --parallel.",
            2**20,
        ),
    ] = None,
    walltime: Annotated[
        str | None,
        option(
            SCHEDULER,
            "DURATION",
            "Limit the job's time, as in 2h or 1:30:00. Default: the study's time budget and five "
            "minutes, else the scheduler's.",
        ),
    ] = None,
    partition: Annotated[
        str | None,
        option(SCHEDULER, "NAME", "Submit to this partition or queue.", "--partition", "--queue"),
    ] = None,
    account: Annotated[
        str | None, option(SCHEDULER, "NAME", "Charge this account or project.")
    ] = None,
    directive: Annotated[
        list[str] | None,
        option(
            SCHEDULER, "TEXT", "Add a directive, as in --directive=--qos=high. May be repeated."
        ),
    ] = None,
    only_print: Annotated[
        bool,
        option(SCHEDULER, None, "Print the job, and submit nothing.", "--print", "--dry-run"),
    ] = False,
    output: Annotated[
        Path | None,
        option(
            SCHEDULER, "FILE", "Write the job to a new file, and submit nothing.", "--output", "-o"
        ),
    ] = None,
) -> None:
    """Run a study as a batch job.

    The job calls `tune run` with your arguments. Its script and its log go to jobs/ in the study.
    """
    from tuner.api.loading import request_of
    from tuner.api.options import RunOptions, duration_s
    from tuner.cli.display.console import write_new
    from tuner.export.job import SchedulerRequest, job_script, submit_to_slurm
    from tuner.study.session import check_request

    command = options.trainers_command(context)
    words = [*context.args, *(["--", *command] if command else [])]
    if walltime and walltime.strip().isdecimal():
        raise InputError(f"--walltime: {walltime} has no unit. Write {walltime}m for minutes.")
    walltime_s = duration_s(walltime, "--walltime")
    is_submitted = scheduler == "slurm" and not (output or only_print)
    directives = tuple(directive or ())
    wanted = SchedulerRequest(
        scheduler, nodes, walltime_s, partition, account, directives, is_submitted
    )

    program: Any = context.find_root().command
    of_run = program.commands["run"].make_context("submit", list(words), parent=context.parent)
    # The job asks for the trainer's verdicts itself.
    request, folder = request_of(options.given(of_run, RunOptions), notify)
    if request.address:
        raise InputError("--address: a job starts a Ray of its own. Use `tune run`, or remove it.")
    check_request(request, is_elsewhere=True)
    folder.refuse_if_taken()
    script = job_script(wanted, request, folder, _without_capture(words, request, folder))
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


def _without_capture(words: list[str], request: "Request", folder: "StudyFolder") -> list[str]:
    """`run`'s arguments with the captured command in the script's place, so no job runs that."""
    trainer = request.spec.trainer
    if not (trainer and trainer.captured):
        return words
    own = [
        word for word in words[: words.index("--")] if word not in ("--capture", "--allow-network")
    ]
    return [*own, "--study", str(folder.path), "--", *trainer.captured]
