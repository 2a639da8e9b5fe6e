"""A launch as a self-contained torchrun script."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import jinja2

from tuner.records import Trial
from tuner.spec.job import Job
from tuner.trainers.base import Purpose, Trainer
from tuner.trainers.launch import File, Python, Word

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["quote"] = shlex.quote
_TEMPLATES.filters["one_line"] = lambda text: "".join(c if c.isprintable() else " " for c in text)


def launch_script(trainer: Trainer, job: Job, trial: Trial, purpose: Purpose) -> str:
    launch = trainer.launch(job, trial.layout, purpose)
    return _TEMPLATES.get_template("torchrun.sh.jinja").render(
        header=_header(job, trial),
        gpus=job.gpus,
        nodes=job.nodes,
        python=job.hardware.python,
        launch=launch,
        command=_command_lines(launch.command),
    )


def _header(job: Job, trial: Trial) -> list[str]:
    hardware = job.hardware
    software = ", ".join(f"{name} {version}" for name, version in hardware.software.items())
    lines = [
        f"Layout:   {trial.layout}",
        f"Study:    {job.spec.name} in {job.precision}, trial {trial.number}",
        f"Devices:  {job.gpus} x {hardware.name}, {hardware.gpus_per_node} to a node",
        f"Software: {software}",
    ]
    if trial.measurement:
        lines.append(f"Measured: {trial.measurement}")
    return lines


def _command_lines(command: Sequence[Word]) -> list[str]:
    """A line for each flag, with its values."""
    lines: list[list[str]] = []
    for word in command:
        if not lines or (isinstance(word, str) and word.startswith("--")):
            lines.append([])
        lines[-1].append(_shell_word(word))
    return [" ".join(line) for line in lines]


def _shell_word(word: Word) -> str:
    if isinstance(word, Python):
        return '"$python"'
    return f'"$files"/{shlex.quote(word.name)}' if isinstance(word, File) else shlex.quote(word)
