"""The commands that start or continue a search."""

import json
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from tuner.cli import options
from tuner.errors import InputError

if TYPE_CHECKING:
    from tuner.spec.job import Request
    from tuner.store.folder import StudyFolder

# `submit` hands the arguments that it does not know to `run`.
SUBMIT_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}


def run(
    context: typer.Context,
    gpus: options.Gpus,
    spec: options.OptionalSpec = None,
    device: options.Device = "cuda",
    memory: options.Memory = None,
    gbs: options.Gbs = None,
    seq: options.Seq = None,
    trials: options.Trials = None,
    time: options.Time = None,
    gpu_hours: options.GpuHours = None,
    tokens: options.Tokens = None,
    samples: options.Samples = None,
    keep_going: options.KeepGoing = False,
    study: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: runs/<spec>-<N>gpu.")
    ] = None,
    address: options.Address = None,
    gpus_per_node: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Default: as many as the nodes allow.")
    ] = None,
    parallel: options.Parallel = None,
    sampler: options.Sampler = "guided",
    seed: options.Seed = 0,
    warm_start: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="Another study to learn from. May be repeated."),
    ] = None,
    rehearse: Annotated[
        bool | None,
        typer.Option(help="Check memory with lone ranks first. Default: where that should pay."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what trials would run, and start none.")
    ] = False,
    capture: options.Capture = False,
    no_ask: options.NoAsk = False,
    only: options.Only = None,
    keep_checkpoints: options.KeepCheckpoints = False,
    no_switches: options.NoSwitches = False,
    as_json: options.Json = False,
) -> None:
    """Search for the fastest layout. Continues the study if it exists."""
    from tuner.cli.display.dry_run import show_commands
    from tuner.cli.display.progress import search
    from tuner.cli.loading import JobArguments, with_verdicts
    from tuner.spec.job import Request
    from tuner.store.folder import StudyFolder

    for other in warm_start or ():
        StudyFolder(other).read_job()
    command = options.trainers_command(context)
    how = capture, no_ask, only, keep_checkpoints, no_switches
    arguments = JobArguments(spec, command, gpus, gbs, seq, *how, device)
    loaded = arguments.spec(study, may_resume=True)
    budget = options.budget(trials, time, gpu_hours, keep_going)
    if rehearse is not None:
        limits = loaded.trial.model_copy(update={"rehearse": rehearse})
        loaded = loaded.model_copy(update={"trial": limits})
    request = Request(
        spec=loaded.overridden(**budget, **options.run_length(tokens, samples)),
        gpus=gpus,
        device=device,
        memory_mib=options.memory_mib(memory),
        gpus_per_node=gpus_per_node,
        sampler=sampler.lower(),
        seed=seed,
        parallel=parallel,
        address=address,
        warm_start=tuple(dict.fromkeys(str(other.resolve()) for other in warm_start or ())),
    )
    if not context.obj:  # a job asks for the verdicts itself
        request = with_verdicts(request)
    if dry_run:
        show_commands(request, as_json)
        return
    folder = StudyFolder(study) if study else StudyFolder.default_for(request.spec.name, gpus)
    (context.obj or search)(request, folder, as_json)  # `submit` passes its own handler as obj


def resume(
    study: options.StudyArgument,
    trials: options.Trials = None,
    time: options.Time = None,
    gpu_hours: options.GpuHours = None,
    tokens: options.Tokens = None,
    samples: options.Samples = None,
    keep_going: options.KeepGoing = False,
    address: options.Address = None,
    parallel: options.Parallel = None,
    as_json: options.Json = False,
) -> None:
    """Continue a study with its stored settings."""
    from tuner.cli.display.progress import search
    from tuner.store.folder import StudyFolder

    folder = StudyFolder(study)
    job = folder.read_job()
    if address is None and "RAY_ADDRESS" not in os.environ:
        address = job.address
    budget = options.budget(trials, time, gpu_hours, keep_going)
    changes = {
        "spec": job.spec.overridden(**budget, **options.run_length(tokens, samples)),
        "address": address,
        "parallel": parallel or job.parallel,
        "gpus_per_node": job.hardware.gpus_per_node,
    }
    search(job.model_copy(update=changes), folder, as_json)


def rerun(
    context: typer.Context,
    source: options.StudyArgument,
    study: Annotated[Path, typer.Option(metavar="DIR", help="The new study.")],
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="For every rank. May be repeated."),
    ] = None,
    top: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Only the fastest. Default: all that ran."),
    ] = None,
    address: options.Address = None,
    as_json: options.Json = False,
) -> None:
    """Run a study's layouts again: in this installation, with --env, or by a COMMAND after `--`."""
    from tuner.cli.display.progress import search
    from tuner.export.transfer import request_to_rerun
    from tuner.results.ranking import read_ranking
    from tuner.store.folder import StudyFolder

    if study.resolve() == source.resolve():
        raise InputError(f"--study: {study} is the study to run again. Name a new folder.")
    if wrong := [each for each in env or () if "=" not in each]:
        raise InputError(f"--env: {wrong[0]!r} is not of the form NAME=VALUE.")
    ranking = read_ranking(StudyFolder(source))
    placed = [each.layout_result for each in ranking.verdict.results] if ranking.verdict else []
    first = [each for each in placed if not each.is_baseline or each is placed[0]]
    layouts = list(dict.fromkeys(each.layout for each in (*first, *ranking.ranked)))[:top]
    if not layouts:
        raise InputError(f"no layout has run in {source}. Continue it with `tune resume`.")
    variables = dict(each.split("=", 1) for each in env or ())
    request = request_to_rerun(ranking.job, layouts, variables, options.trainers_command(context))
    request = request.model_copy(update={"address": address or request.address})
    search(request, StudyFolder(study), as_json)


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
    from tuner.cli.display.console import write_new
    from tuner.export.job import SchedulerRequest, job_script, submit_to_slurm
    from tuner.study.session import check_request

    command = options.trainers_command(context)
    words = [*context.args, *(["--", *command] if command else [])]
    if walltime and walltime.strip().isdecimal():
        raise InputError(f"--walltime: {walltime} has no unit. Write {walltime}m for minutes.")
    walltime_s = options.duration_s(walltime, "--walltime")
    is_submitted = scheduler == "slurm" and not (output or only_print)
    directives = tuple(directive or ())
    wanted = SchedulerRequest(
        scheduler, nodes, walltime_s, partition, account, directives, is_submitted
    )

    def submit_request(request: "Request", folder: "StudyFolder", as_json: bool) -> None:
        if request.address:
            raise InputError(
                "--address: a job starts a Ray of its own. Use `tune run`, or remove it."
            )
        check_request(request, is_elsewhere=True)
        folder.refuse_if_taken()
        script = job_script(wanted, request, folder, _without_capture(words, request, folder))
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
    with run.make_context(
        "submit", list(words), parent=context.parent, obj=submit_request
    ) as inner:
        run.invoke(inner)


def _without_capture(words: list[str], request: "Request", folder: "StudyFolder") -> list[str]:
    """`run`'s arguments with the captured command in the script's place, so no job runs that."""
    trainer = request.spec.trainer
    if not (trainer and trainer.captured):
        return words
    own = [word for word in words[: words.index("--")] if word != "--capture"]
    return [*own, "--study", str(folder.path), "--", *trainer.captured]


def init(
    context: typer.Context,
    gpus: options.Gpus,
    spec: options.OptionalSpec = None,
    gbs: options.Gbs = None,
    seq: options.Seq = None,
    output: options.OutputFile = None,
    capture: options.Capture = False,
    no_ask: options.NoAsk = False,
    only: options.Only = None,
    keep_checkpoints: options.KeepCheckpoints = False,
    no_switches: options.NoSwitches = False,
) -> None:
    """Write the spec that `run` would use with these arguments, for you to edit."""
    from tuner.cli.display.console import write_new
    from tuner.cli.loading import JobArguments, notify
    from tuner.export.spec_file import to_yaml
    from tuner.trainers.specs import cautions

    command = options.trainers_command(context)
    how = capture, no_ask, only, keep_checkpoints, no_switches
    arguments = JobArguments(spec, command, gpus, gbs, seq, *how)
    text = to_yaml(loaded := arguments.spec(), gpus)
    for notice in cautions(loaded, gpus):
        notify(notice)
    if output is None:
        typer.echo(text, nl=False)
        return
    write_new(output, text)
    typer.echo(f"Wrote {output}. Next: tune run {output} --gpus {gpus}", err=True)
