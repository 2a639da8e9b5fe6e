from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from tuner.cli import options
from tuner.errors import InputError

if TYPE_CHECKING:
    from tuner.spec.job import Request
    from tuner.store.folder import StudyFolder

CONTEXT = {"allow_extra_args": True, "ignore_unknown_options": True}  # those are for `run`


def submit(
    context: typer.Context,
    scheduler: Annotated[
        Literal["slurm", "pbs", "sge"],
        typer.Option(case_sensitive=False, help="Jobs for PBS and SGE are only printed."),
    ] = "slurm",
    nodes: Annotated[
        int | None, typer.Option(min=1, max=2**20, metavar="N", help="Default: what a trial needs.")
    ] = None,
    walltime: Annotated[
        str | None, typer.Option(metavar="DURATION", help="The job's time limit.")
    ] = None,
    partition: Annotated[
        str | None, typer.Option("--partition", "--queue", metavar="NAME", help="Or the queue.")
    ] = None,
    account: Annotated[str | None, typer.Option(metavar="NAME", help="Or the project.")] = None,
    directive: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEXT", help="One more, as in --directive=--qos=high. May be repeated."
        ),
    ] = None,
    only_print: Annotated[
        bool, typer.Option("--print", "--dry-run", help="Print the job, and submit nothing.")
    ] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Print it to a new file.")
    ] = None,
) -> None:
    """Run a study as a batch job. It takes the SPEC, the options and the COMMAND of `run`."""
    import json
    import shlex

    from tuner.cli.output import write_new
    from tuner.export.job import Wish, job_script, submit_to_slurm
    from tuner.session import check_request

    command = options.trainers_command(context)
    words = [*context.args, *(["--", *command] if command else [])]
    if walltime and walltime.strip().isdecimal():
        raise InputError(f"--walltime: {walltime} has no unit. Write {walltime}m for minutes.")
    walltime_s = options.duration_s(walltime, "--walltime")
    is_submitted = scheduler == "slurm" and not (output or only_print)
    directives = tuple(directive or ())
    wish = Wish(scheduler, nodes, walltime_s, partition, account, directives, is_submitted)

    def hand_in(request: "Request", folder: "StudyFolder", as_json: bool) -> None:
        if request.address:
            raise InputError(
                "--address: a job starts a Ray of its own. Use `tune run`, or remove it."
            )
        check_request(request, is_elsewhere=True)
        folder.refuse_if_taken()
        script = job_script(wish, request, folder, words)
        if output:
            write_new(output, script)
        elif not is_submitted:
            typer.echo(script, nl=False)
        else:
            job, log = submit_to_slurm(script, folder)
            if as_json:
                typer.echo(json.dumps({"job": job, "study": str(folder.path), "log": str(log)}))
            else:
                typer.echo(f"Submitted Slurm job {job}. Its log is {log}")
                typer.echo(f"Watch it with: tune status {shlex.quote(str(folder.path))}")

    program: Any = context.find_root().command
    run = program.commands["run"]
    with run.make_context("submit", list(words), parent=context.parent, obj=hand_in) as inner:
        run.invoke(inner)
