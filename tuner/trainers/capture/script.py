"""Runs a user's script up to its first launch, and returns that launch as a plain command."""

import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tuner.errors import InputError
from tuner.spec.schema import SET_FOR_EACH_RANK
from tuner.trainers.capture import sandbox, slurm
from tuner.trainers.capture.tracer import LIMIT_S, PREFIXES, Started
from tuner.trainers.command import LAUNCHERS, is_python
from tuner.trainers.flags import Flags
from tuner.trainers.front_ends import FRONT_ENDS
from tuner.trainers.secrets import secret_values
from tuner.trainers.shell import is_among
from tuner.trainers.specs import Notify
from tuner.trainers.srun import container_of

SCRIPTS = (".sh", ".bash", ".sbatch", ".slurm", ".sub")
_PYTHON = [sys.executable, "-P"]
_NOT_THE_TRAINERS = (
    *("SLURM*", "SRUN_*", "SBATCH_*", "TUNE_CAPTURE_*", "BASH*", "PS1", "_", "PWD", "OLDPWD"),
    *("SHLVL", "NODE_RANK", "VIRTUAL_ENV_PROMPT", *(SET_FOR_EACH_RANK - {"CUDA_VISIBLE_DEVICES"})),
)
_WARNING = (
    "This machine allows no overlay, so the script runs in place up to its first launch. Each line "
    "before that really writes, moves and removes files, and a `| tee FILE` beside the launch "
    "empties FILE. sbatch and scancel do nothing. Run it?"
)


def captured(
    words: Sequence[str], gpus: int, notify: Notify, confirm: Callable[[str], bool]
) -> list[str]:
    """The first launch of the script that `words` run, with its folder and its variables.

    Where no overlay can take the script's writes, it runs only if `confirm` agrees.
    """
    if not words:
        raise InputError("--capture needs the script after `--`, as in --capture -- bash train.sh.")
    for path in (Path(word) for word in words[:4] if word.endswith(SCRIPTS)):
        with suppress(OSError), path.open("rb") as file:
            if b"\r\n" in file.read(2**20):
                raise InputError(
                    f"{path}: has Windows line ends, which a shell takes for text. Convert it, as "
                    "with dos2unix."
                )
    has_overlay = sandbox.is_possible(_PYTHON)
    if not (has_overlay or confirm(_WARNING)):
        raise InputError("--capture: the script was not run. Give the trainer's command itself.")
    where = "over a throw-away overlay" if has_overlay else "in place"
    notify(f"Running the script {where}, up to its first launch")
    with tempfile.TemporaryDirectory(prefix="tune-") as scratch:
        env = _with_stand_ins(Path(scratch))
        launch = _traced(words, gpus, env, has_overlay=has_overlay)
    if launch.through:
        notify(f"The script starts the trainer through {', '.join(launch.through)}. Trials do not")
    if unset := ", ".join(name for name in env.keys() - launch.env.keys() if _is_theirs(name)):
        notify(f"The script unsets {unset}. Unset that in this shell too, or trials get it")
    if per_task := ", ".join(filter(_is_theirs, launch.env.get(slurm.PER_TASK, "").split())):
        notify(f"The script sets {per_task} task by task. Here every rank gets the first task's")
    command = _as_command(_with_written_files(launch, notify), env)
    if any(slurm.JOB_ID in word for word in command):
        notify(f"The command holds its job's id, which is now fixed at {slurm.JOB_ID}")
    return command


def _with_stand_ins(folder: Path) -> dict[str, str]:
    """An environment with inert Slurm commands, and with the launchers that this machine lacks."""
    env, first, last = dict(os.environ), folder / "first", folder / "last"
    # The script may have changed Python's variables by then.
    start = f"import sys; sys.path = {sys.path!r}; import {slurm.__name__} as m; m.main()"
    ours = shlex.join([sys.executable, "-I", "-c", start])
    programs = {first / name: f'exec {ours} {name} "$@"' for name in slurm.COMMANDS}
    for name in (*LAUNCHERS, *FRONT_ENDS, *PREFIXES, "python", "python3"):
        programs[last / name] = f'echo "{name}: command not found" >&2; exit 127'
    for path, text in programs.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)
    for name in slurm.COMMANDS:  # a function outlasts a `module load slurm`
        env[f"BASH_FUNC_{name}%%"] = f'() {{ {shlex.quote(str(first / name))} "$@"\n}}'
    path_list = os.pathsep.join([str(first), *os.get_exec_path(), str(last)])
    return env | {"PATH": path_list, slurm.FOLDER: str(folder)}


def _traced(
    words: Sequence[str], gpus: int, env: Mapping[str, str], *, has_overlay: bool
) -> Started:
    """Runs the script under the tracer. If it launches nothing, the error has its last lines."""
    with tempfile.TemporaryFile() as result, tempfile.TemporaryFile() as output:
        tracer = [*_PYTHON, "-m", Started.__module__, str(result.fileno()), str(gpus)]
        start = (
            [*sandbox.unshare_words(), *tracer, "overlay"] if has_overlay else [*tracer, "plain"]
        )
        subprocess.run(
            [*start, *words],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[result.fileno()],
            check=False,
        )
        result.seek(0)
        if found := json.loads(result.read() or "null"):
            return Started(**found)
        output.seek(max(0, output.seek(0, os.SEEK_END) - 2000))
        last = "\n  ".join(output.read().decode(errors="replace").splitlines()[-5:])
    for secret in secret_values(env, ()):
        last = last.replace(secret, "***")
    raise InputError(
        f"--capture: the script started no launcher and no known trainer before it "
        f"ended, or in {LIMIT_S} s. Give it the arguments and variables that it needs, or give the "
        "trainer's command itself." + f" Its last lines:\n  {last}" * bool(last)
    )


def _with_written_files(launch: Started, notify: Notify) -> Started:
    """The launch with a lasting copy of each config file that went away with the overlay."""
    words = list(launch.words)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tune/captured")
    for name, text in launch.written.items():
        with suppress(OSError, UnicodeDecodeError):
            if Path(launch.directory, name).read_text(encoding="utf-8") == text:
                continue
        copy = cache / hashlib.sha256(text.encode()).hexdigest()[:16] / Path(name).name
        copy.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        copy.write_text(text, encoding="utf-8")
        is_it = (word == name or word.endswith(f"={name}") for word in words)
        words = [
            w.removesuffix(name) + str(copy) if it else w
            for w, it in zip(words, is_it, strict=True)
        ]
        notify(f"The script writes {name}. Trials and the export read its copy, {copy}")
    return replace(launch, words=words)


def _as_command(launch: Started, before: Mapping[str, str]) -> list[str]:
    """The launch as the words of a command. `before` is the script's environment at its start."""
    step = Flags(tuple(json.loads(launch.env.get(slurm.SRUN, "[]"))))
    words, directory, is_contained = list(launch.words), launch.directory, container_of(step)
    if step.words and is_python(words[0]) and "-m" not in words[:3]:
        for name in (
            Flags(tuple(words)).only("rank", "local-rank", "node-rank", "global-rank").names
        ):
            raise InputError(
                f"--capture: the script gives each task its own --{name}, and only the first's "
                "was seen. Have the trainer read RANK and LOCAL_RANK instead."
            )
    if is_contained:
        directory = str(Path.cwd())
        step = step.setting([("container-workdir", launch.env.get(slurm.WORKDIR) or None)])
    elif not Path(directory).is_dir():
        raise InputError(f"--capture: the script makes its own folder, {directory}. Make it first.")
    variables = dict(_changed(launch.env, before, is_a_task=bool(step.words)))
    if is_contained:
        variables.pop("PATH", None)
    elif "/" not in words[0] and "PATH" in variables:
        words[0] = shutil.which(words[0], path=variables["PATH"]) or words[0]
    options = [f"--{n}={v}" if (v := step.value(n)) else f"--{n}" for n in step.names]
    srun = ["srun", *options] if options else []
    assignments = (f"{name}={value}" for name, value in variables.items())
    return ["env", f"--chdir={directory}", *assignments, *srun, *words]


def _changed(
    env: Mapping[str, str], before: Mapping[str, str], *, is_a_task: bool
) -> Iterator[tuple[str, str]]:
    """The variables that the script has set for the trainer, in the order of their names."""
    for name, value in sorted(env.items()):
        is_for_one_task = is_a_task and name == "CUDA_VISIBLE_DEVICES" and "," not in value
        if value != before.get(name) and _is_theirs(name) and not is_for_one_task:
            parts = (x for x in value.split(os.pathsep) if not x.startswith(before[slurm.FOLDER]))
            yield name, os.pathsep.join(parts)


def _is_theirs(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not is_among(name, _NOT_THE_TRAINERS)
