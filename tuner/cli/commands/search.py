"""The commands that start or continue a search."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from tuner.cli import options
from tuner.cli.display.prose import notify
from tuner.cli.options import CLUSTER, JOB, OUTPUT, SEARCH, USE_RAY, count, option
from tuner.errors import InputError


def run(
    context: typer.Context,
    gpus: options.Gpus,
    spec: options.OptionalSpec = None,
    gbs: options.Gbs = None,
    seq: options.Seq = None,
    study: Annotated[
        Path | None,
        option(
            JOB,
            "DIR",
            "Keep the study in this folder: a new or empty one, or a study to continue. "
            "Default: runs/<spec>-<N>gpu.",
        ),
    ] = None,
    capture: options.Capture = False,
    allow_network: options.AllowNetwork = False,
    no_sandbox: options.NoSandbox = False,
    no_ask: options.NoAsk = False,
    device: options.Device = "cuda",
    gpus_per_node: Annotated[
        int | None,
        count(
            CLUSTER,
            "Run this many ranks on every node. Default: as many as fit; for `submit`, up to 8.",
        ),
    ] = None,
    memory: options.Memory = None,
    address: options.Address = None,
    parallel: options.Parallel = None,
    trials: options.Trials = None,
    time: options.Time = None,
    gpu_hours: options.GpuHours = None,
    tokens: options.Tokens = None,
    samples: options.Samples = None,
    keep_going: options.KeepGoing = False,
    only: options.Only = None,
    keep_checkpoints: options.KeepCheckpoints = False,
    no_switches: options.NoSwitches = False,
    warm_start: Annotated[
        list[Path] | None,
        option(
            SEARCH, "DIR", "Learn from another study on the same kind of device. May be repeated."
        ),
    ] = None,
    rehearse: Annotated[
        bool | None,
        option(
            SEARCH,
            None,
            "Always or never check memory with lone ranks before trials. The study keeps this "
            "setting. Default: the spec's, else where it should pay.",
        ),
    ] = None,
    sampler: options.Sampler = "guided",
    seed: options.Seed = 0,
    dry_run: Annotated[
        bool,
        option(
            OUTPUT,
            None,
            "Start no trial. Print the first one's command, and the likeliest few as differences "
            "from it. With --json, print every layout's whole command.",
            "--dry-run",
        ),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Search for the fastest layout, and write its launch script.

    It tunes your own trainer if there is a COMMAND, and else the built-in one. Run it again to
    continue the study. To try it with no GPU:

    \b
      tune run gpt-tiny --gpus 2 --device cpu
    """
    from tuner.api.loading import request_of, with_verdicts
    from tuner.api.options import RunOptions
    from tuner.cli.display.dry_run import show_commands
    from tuner.cli.display.progress import search

    request, folder = request_of(options.given(context, RunOptions), notify)
    request = with_verdicts(request, notify)
    if dry_run:
        show_commands(request, as_json)
    else:
        search(request, folder, as_json)


def resume(
    context: typer.Context,
    study: options.StudyArgument,
    trials: options.Trials = None,
    time: options.Time = None,
    gpu_hours: options.GpuHours = None,
    tokens: options.Tokens = None,
    samples: options.Samples = None,
    keep_going: options.KeepGoing = False,
    address: Annotated[
        str | None,
        option(CLUSTER, "HOST:PORT", f"{USE_RAY} Default: RAY_ADDRESS, else the study's."),
    ] = None,
    parallel: options.Parallel = None,
    no_sandbox: options.NoSandbox = False,
    as_json: options.Json = False,
) -> None:
    """Continue a study with its stored settings.

    An option that you leave out keeps the value that the study has.
    """
    from tuner.api.loading import resumed
    from tuner.api.options import ResumeOptions
    from tuner.cli.display.progress import search
    from tuner.store.folder import StudyFolder

    folder = StudyFolder(study)
    search(resumed(folder, options.given(context, ResumeOptions)), folder, as_json)


def rerun(
    context: typer.Context,
    source: options.StudyArgument,
    study: Annotated[Path, option(JOB, "DIR", "Keep the new study in this folder.")],
    env: Annotated[
        list[str] | None,
        option(JOB, "NAME=VALUE", "Set this variable for every rank. May be repeated."),
    ] = None,
    top: Annotated[
        int | None,
        count(JOB, "Run only the N fastest, from the winner down. Default: all that ran."),
    ] = None,
    address: Annotated[
        str | None,
        option(CLUSTER, "HOST:PORT", f"{USE_RAY} Default: the study's, else as for `run`."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Run a study's layouts again as a new study, to compare with.

    What differs may be this installation, --env, or another command after `--`.
    """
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


def init(
    context: typer.Context,
    gpus: options.Gpus,
    spec: options.OptionalSpec = None,
    gbs: options.Gbs = None,
    seq: options.Seq = None,
    capture: options.Capture = False,
    allow_network: options.AllowNetwork = False,
    no_sandbox: options.NoSandbox = False,
    no_ask: options.NoAsk = False,
    only: options.Only = None,
    keep_checkpoints: options.KeepCheckpoints = False,
    no_switches: options.NoSwitches = False,
    output: options.OutputFile = None,
) -> None:
    """Write the spec that `run` would use, for you to edit.

    It never overwrites a file.
    """
    from tuner.adapters.specs import cautions
    from tuner.api.loading import spec_of
    from tuner.api.options import JobOptions
    from tuner.cli.display.console import write_new
    from tuner.export.spec_file import to_yaml

    loaded = spec_of(options.given(context, JobOptions), gpus, "cuda", notify)
    text = to_yaml(loaded, gpus)
    for notice in cautions(loaded, gpus):
        notify(notice)
    if output is None:
        typer.echo(text, nl=False)
        return
    write_new(output, text)
    notify(f"Wrote {output}. Next: tune run {shlex.quote(str(output))} --gpus {gpus}")
