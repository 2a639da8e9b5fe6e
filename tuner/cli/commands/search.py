"""The commands that start or continue a search."""

import shlex
from functools import partial
from pathlib import Path

import typer

from tuner.api.declaring import CLUSTER, JOB, OUTPUT, REQUIRED
from tuner.api.options import (
    COMMAND,
    GPUS,
    OUTPUT_FILE,
    USE_RAY,
    JobOptions,
    ResumeOptions,
    RunOptions,
)
from tuner.cli.display.console import notify, write_new
from tuner.cli.options import JSON, STUDY
from tuner.errors import InputError


def run(
    options: RunOptions,
    dry_run: bool = OUTPUT.flag(
        "Start no trial. Print the first one's command, and the likeliest few as differences from "
        "it. With --json, print every layout's whole command."
    ),
    as_json: bool = JSON,
) -> None:
    """Search for the fastest layout, and write its launch script.

    It tunes your own trainer if there is a COMMAND, and else the built-in one. Run it again to
    continue the study. To try it with no GPU:

    \b
      tune run gpt-tiny --gpus 2 --device cpu
    """
    from tuner.api.loading import request_of, reread
    from tuner.cli.display.activity import showing
    from tuner.cli.display.dry_run import show_commands
    from tuner.cli.display.progress import search
    from tuner.study.judging import judged

    with showing("reading the job") as activity:
        request, folder = request_of(options, activity.say)
        request = judged(request, activity.say)
    again = partial(reread, options, request)
    if dry_run:
        show_commands(request, as_json, None if options.no_ask else again)
    else:
        search(request, folder, as_json, again)


def resume(options: ResumeOptions, study: Path = STUDY, as_json: bool = JSON) -> None:
    """Continue a study with its stored settings.

    An option that you leave out keeps the value that the study has.
    """
    from tuner.api.loading import resumed
    from tuner.cli.display.progress import search
    from tuner.store.folder import StudyFolder

    folder = StudyFolder(study)
    search(resumed(folder, options), folder, as_json)


def rerun(
    source: Path = STUDY,
    command: tuple[str, ...] = COMMAND,
    study: Path = JOB.option("DIR", "Keep the new study in this folder.", default=REQUIRED),
    env: tuple[str, ...] = JOB.repeated(
        "NAME=VALUE", "Set this variable for every rank. May be repeated."
    ),
    top: int | None = JOB.count(
        "Run only the N fastest, from the winner down. Default: all that ran."
    ),
    address: str | None = CLUSTER.option(
        "HOST:PORT", f"{USE_RAY} Default: the study's, else as for `run`."
    ),
    as_json: bool = JSON,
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
    if wrong := [each for each in env if "=" not in each]:
        raise InputError(f"--env: {wrong[0]!r} is not of the form NAME=VALUE.")
    ranking = read_ranking(StudyFolder(source))
    placed = [each.layout_result for each in ranking.verdict.results] if ranking.verdict else []
    first = [each for each in placed if not each.is_baseline or each is placed[0]]
    layouts = list(dict.fromkeys(each.layout for each in (*first, *ranking.ranked)))[:top]
    if not layouts:
        raise InputError(f"no layout has run in {source}. Continue it with `tune resume`.")
    variables = dict(each.split("=", 1) for each in env)
    request = request_to_rerun(ranking.job, layouts, variables, command)
    request = request.model_copy(update={"address": address or request.address})
    search(request, StudyFolder(study), as_json)


def init(options: JobOptions, gpus: int = GPUS, output: Path | None = OUTPUT_FILE) -> None:
    """Write the spec that `run` would use, for you to edit.

    It never overwrites a file.
    """
    from tuner.adapters.specs import cautions
    from tuner.api.loading import spec_of
    from tuner.cli.display.activity import showing
    from tuner.export.spec_file import to_yaml

    with showing("reading the job") as activity:
        loaded = spec_of(options, gpus, "cuda", activity.say)
    text = to_yaml(loaded, gpus)
    for notice in cautions(loaded, gpus):
        notify(notice)
    if output is None:
        typer.echo(text, nl=False)
        return
    write_new(output, text)
    notify(f"Wrote {output}. Next: tune run {shlex.quote(str(output))} --gpus {gpus}")
