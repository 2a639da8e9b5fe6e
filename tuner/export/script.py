"""A launch as a self-contained script, as bare flags, or as JSON."""

import json
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path, PurePath

from tuner.adapters.pinning import on_resuming
from tuner.adapters.registry import trainer_of
from tuner.command import shell
from tuner.command.launch import File, Launch, Python, Word
from tuner.command.line import split_command
from tuner.errors import InputError
from tuner.export.resources import Resources
from tuner.export.templating import quote, render
from tuner.export.transfer import carried_over
from tuner.records import Phase, Trial
from tuner.results.notes import on_routing, on_the_loss, warnings
from tuner.results.ranking import Ranking
from tuner.results.sameness import on_the_job
from tuner.spec.job import Job

_LOCAL_RANK = "<local rank>"  # stands in the script's command until a rank fills it in


def trial_script(job: Job, trial: Trial, purpose: Phase) -> str:
    """The torchrun script that repeats a trial as it ran."""
    launch = trainer_of(job.spec).launch(job, trial.layout, purpose)
    return _script("torchrun", job, launch, _header(job, trial))


def launch_script(
    ranking: Ranking, trial: Trial, launcher: str = "torchrun", other: Job | None = None
) -> str:
    """The script that trains with the trial's layout; for `flags` or `json`, that form instead.

    `other` is the same job with another trainer, to export for in place of the measured one.
    """
    job = other or ranking.job
    layout = carried_over(trial.layout, other) if other else trial.layout
    launch = trainer_of(job.spec).launch(job, layout, "export")
    header = [*_header(ranking.job, trial), f"Measured: {ranking.figures_of(trial)}"]
    header += _remarks(ranking, trial, other)
    if launch.edits:
        header += ["In code:  this script sets these as yours starts. To edit yours instead:"]
        header += [f"          {edit}" for edit in launch.edits]
    header += _wrapped(f"Job:      {on_the_job(ranking, trial)}")
    header += _wrapped(f"Loss:     {on_the_loss(ranking, trial)}")
    for warning in warnings(ranking):
        header += _wrapped(f"WARNING:  {warning}")
    if launcher not in ("flags", "json"):
        return _script(launcher, job, launch, header)
    command = launch.spelled(PurePath(), job.hardware.python)
    flags = [str(word) for word in split_command(command[len(launch.prefix) :])[1].words]
    if launcher == "flags" and launch.edits:
        edits = "; ".join(launch.edits)
        raise InputError(f"flags cannot give this layout. Export a script, or edit yours: {edits}.")
    if launcher == "flags":
        return " ".join(map(quote, flags)) + "\n"
    about = {"about": header, "layout": trial.layout.as_dict(), "command": command, "flags": flags}
    secrets = launch.needed_secrets
    needs = {"env": launch.chosen_env, "files": dict(launch.files), "secrets": secrets}
    local_rank_flag = launch.rank_argument and launch.rank_argument.flag
    place: dict[str, object] = {"directory": launch.directory, "local_rank_flag": local_rank_flag}
    place |= {"container": launch.container} if launch.container else {}
    return json.dumps(about | needs | place, indent=2) + "\n"


def _script(launcher: str, job: Job, launch: Launch, header: Sequence[str]) -> str:
    """Renders a launch with the template of `launcher`, under the comment lines `header`."""
    if launch.container and launcher not in ("torchrun", "slurm"):
        raise InputError(
            f"--launcher {launcher}: only srun starts this job's container. Use slurm."
        )
    launcher = "slurm" if launch.container else launcher
    has_paths = "TUNE_COPIES" in launch.env or any(isinstance(x, File) for x in launch.command)
    return render(
        launcher,
        header=header,
        gpus=job.gpus,
        nodes=job.nodes,
        each=job.hardware.gpus_per_node,
        has_gpus=job.device == "cuda",
        python=launch.python or job.hardware.python,
        launch=launch,
        is_direct=launch.is_alone and launcher == "torchrun",  # one process needs no launcher
        has_files=has_paths or launch.files or launch.probe is not None,
        defaults=launch.chosen_defaults if launcher == "torchrun" else launch.defaults,
        own_python=sys.executable,
        instruments=json.dumps(launch.probe),
        python_path=":".join(launch.python_folders(Path("$files"))),
        has_python=Python() in launch.command,
        command=_command_lines(launch.words(_LOCAL_RANK)),
        rank_argument=launch.rank_argument and f"{launch.rank_argument.flag}={_LOCAL_RANK}",
        resources=Resources.as_measured(job),
        gpu_ids=job.gpu_ids,
        prefix_is_for_a_rank=job.spec.command.launcher.name in ("none", "srun"),
        torch_version=job.hardware.software.get("torch"),
        job_variables=shell.SLURM_JOB_VARIABLES,
        node_variables=shell.NODE_VARIABLES,
        mpi_rank_variables=shell.MPI_RANK_VARIABLES,
        mpi_prefixes=shell.MPI_PREFIXES,
    )


def _header(job: Job, trial: Trial) -> list[str]:
    """The header lines that name the layout, study, trainer, devices and software."""
    hardware = job.hardware
    software = ", ".join(f"{name} {version}" for name, version in hardware.software.items())
    return [
        f"Layout:   {trial.layout}",
        f"Study:    {job.spec.name} in {job.precision}, trial {trial.number}",
        f"Trainer:  {job.spec.trainer_kind}",
        f"Devices:  {job.gpus} x {hardware.name}, {hardware.gpus_per_node} to a node",
        f"Software: {software}",
    ]


def _remarks(ranking: Ranking, trial: Trial, other: Job | None) -> list[str]:
    """The header lines on the speed-up over the baseline, and on what was not measured."""
    lines, verdict = [], ranking.verdict
    if trial.layout.effective() == ranking.baseline:
        lines.append("Baseline: this is your own layout")
    elif speedup := ranking.speedup_of(trial.layout):
        lines.append(f"Baseline: {speedup:.2f}x the speed of your own layout, {ranking.baseline}")
    if verdict is None:
        lines.append("NOT CONFIRMED: the study is not over, so another layout may be faster.")
    if other:
        kind = other.spec.trainer_kind
        lines.append(f"NOT MEASURED with this command ({kind}). The layout is valid there, but its")
        lines.append("speed and its memory will differ.")
    lines += [line for note in on_routing(ranking.job.spec) for line in textwrap.wrap(note, 96)]
    job = other or ranking.job
    for note in on_resuming(job.spec, job.gpus, trial.layout):
        lines += textwrap.wrap(f"{note}.", 96)
    return lines


def _wrapped(line: str) -> list[str]:
    return textwrap.wrap(line, 96, subsequent_indent=" " * 10)


def _command_lines(command: Sequence[Word]) -> list[str]:
    """The command as lines of shell: one for each flag, with its values."""
    lines: list[list[str]] = []
    for word in command:
        if not lines or (isinstance(word, str) and word.startswith("--")):
            lines.append([])
        lines[-1].append(_shell_word(word))
    return [" ".join(line) for line in lines]


def _shell_word(word: Word) -> str:
    """Quotes a word for the script, where `$files` and `$python` hold the node's paths."""
    if isinstance(word, File):
        before = quote(word.before) if word.before else ""
        return f'{before}"$files"/{quote(word.name + word.after)}'
    # In an array, shellcheck takes a bare comma or = for a slip.
    if isinstance(word, str) and quote(word) == word and set(word) & set(",="):
        return f"'{word}'"
    return '"$python"' if isinstance(word, Python) else quote(word)
