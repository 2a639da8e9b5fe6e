"""Runs a user's script up to its first launch, and returns that launch as a plain command."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from tuner.capture import isolation, slurm
from tuner.capture.files import Copies
from tuner.capture.harmless import doubtful, is_harmless
from tuner.capture.stamps import JOB, START, Stamps
from tuner.capture.tracer import LIMIT_S, PREFIXES, Seen, Started
from tuner.command.flags import Flags
from tuner.command.launchers.front_ends import FRONT_ENDS
from tuner.command.launchers.srun import container_of
from tuner.command.line import LAUNCHERS, is_python
from tuner.command.outputs import settings_in, with_values
from tuner.command.secrets import NOT_STORED, secret_values
from tuner.command.shell import is_among
from tuner.errors import InputError, Notify, Passing
from tuner.sandbox import hold
from tuner.spec.schema import SET_FOR_EACH_RANK

SCRIPTS = (".sh", ".bash", ".sbatch", ".slurm", ".sub")
_NOT_THE_TRAINERS = (
    *("SLURM*", "SRUN_*", "SBATCH_*", "TUNE_CAPTURE_*", "BASH*", "PS1", "_", "PWD", "OLDPWD"),
    *("SHLVL", "NODE_RANK", "VIRTUAL_ENV_PROMPT", *(SET_FOR_EACH_RANK - {"CUDA_VISIBLE_DEVICES"})),
    # The books that `module` and conda keep.
    *("_ModuleTable*", "_LMFILES_*", "LOADEDMODULES*", "__LMOD_*", "__MODULES_*", "*_modshare"),
    *("CONDA_PROMPT_MODIFIER", "CONDA_BACKUP_*"),
)
_HARMLESS_TO_REFUSE = re.compile(r"(\S*/)?(mkdir|tee|touch|rm): ")
_ALLOW = "--allow-network lets every line before the launch really use it"


def captured(
    words: Sequence[str],
    gpus: int,
    notify: Notify,
    *,
    sandbox: bool = True,
    allow_network: bool = False,
) -> list[str]:
    """The first launch of the script that `words` run, with its folder and its variables."""
    if not words:
        raise InputError("--capture needs the script after `--`, as in --capture -- bash train.sh.")
    typed = " ".join(words)
    for path in (Path(word) for word in words[:4] if word.endswith(SCRIPTS)):
        with suppress(OSError), path.open("rb") as file:
            typed += (text := os.fsdecode(file.read(2**20)))
            if "\r\n" in text:
                raise InputError(
                    f"{path}: has Windows line ends, which a shell takes for text. Convert it, as "
                    "with dos2unix."
                )
    kind = hold.kind_here() if sandbox else None
    if sandbox and not kind:
        raise InputError(f"--capture: {hold.NO_SANDBOX}.")
    where = "in the sandbox" if kind else "in place"
    notify(Passing(f"Running the script {where}, up to its first launch"))
    began, scratch = time.time(), Path(tempfile.mkdtemp(prefix="tune-"))
    try:
        env = _with_stand_ins(scratch)
        launch, seen, changes = _traced(words, gpus, env, kind, is_offline=not allow_network)
    finally:
        hold.remove(scratch)
        hold.remove(hold.layers_of(scratch))
    stamps = Stamps(began, time.time(), seen.dates, typed, launch.directory)
    if launch.through:
        notify(f"The script starts the trainer through {', '.join(launch.through)}. Trials do not")
    if unset := ", ".join(filter(_is_theirs, seen.shell.keys() - launch.env.keys())):
        notify(f"The script unsets {unset}. Unset that in this shell too, or trials get it")
    if per_task := ", ".join(filter(_is_theirs, launch.env.get(slurm.PER_TASK, "").split())):
        notify(f"The script sets {per_task} task by task. Here every rank gets the first task's")
    directory, variables, command = _as_command(launch, seen.shell)
    if seen.cut_off:
        _refuse_gaps(seen, variables, command, changes)
        notify(f"{_cut_off(seen)} The script went on without. If the job needs that, {_ALLOW}")
    copies = Copies(changes, launch.directory, stamps)
    copies.keep([*variables.items(), *settings_in(command)], notify)
    secrets = _secrets(launch, variables, command, typed, copies)
    variables = {name: copies.lasting(name, value) for name, value in variables.items()}
    # A secret stays as the script's own file has it, whatever date is in it.
    command = [
        word if any(each in word for each in secrets.values()) else str(lasting)
        for word, lasting in zip(command, with_values(command, copies.lasting), strict=True)
    ]
    variables |= copies.for_the_export()
    if secrets:
        variables |= {**secrets, NOT_STORED: ",".join(secrets)}
        notify(
            f"These may hold secrets, so their values are not stored: {', '.join(secrets)}. To "
            "resume, and to run the export, set them as the script does, as by `set -a; . FILE`"
        )
    command = ["env", f"--chdir={directory}", *(f"{k}={v}" for k, v in variables.items()), *command]
    if any(START in word or JOB in word for word in command):
        notify("The script names a run by its date or job. Each start of the export gets its own")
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
    words: Sequence[str], gpus: int, env: Mapping[str, str], kind: str | None, *, is_offline: bool
) -> tuple[Started, Seen, isolation.Changes]:
    """Runs the script under the tracer. If it launches nothing, the error has its last lines."""
    start = isolation.unshare_words(is_offline=is_offline)
    network = "real" if not is_offline else "own" if start else "denied"
    with tempfile.TemporaryFile() as result, tempfile.TemporaryFile() as output:
        settings = [str(result.fileno()), str(gpus), kind or "", network]
        tracer = [sys.executable, "-P", "-m", Started.__module__, *settings]
        subprocess.run(
            [*start, *tracer, *words],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[result.fileno()],
            check=False,
        )
        result.seek(0)
        found, noted, changes = json.loads(result.read() or "[null, {}, {}]")
        seen = Seen(**noted)
        output.seek(max(0, output.seek(0, os.SEEK_END) - 2**20))
        text = output.read().decode(errors="replace")
    for secret in secret_values(env, ()):
        text = text.replace(secret, "***")
    lines = [line[:400] for line in text.splitlines()]
    refused = [line for line in lines if hold.REFUSAL.search(line)]
    # The launch might have used what a refused line was to write or to fetch.
    is_needed = not found or not all(map(_HARMLESS_TO_REFUSE.match, refused))
    if refused and is_needed and (network == "denied" or kind in (hold.READ_ONLY, hold.LANDLOCK)):
        raise InputError(
            f"--capture: this machine allows no overlay, and the sandbox refused a line:\n  "
            f"{refused[-1]}\nGive the trainer's command itself. Or --no-sandbox lets every line "
            f"before the launch really write, and {_ALLOW.replace('use it', 'use the network')}."
        )
    if found:
        return Started(**found), seen, isolation.Changes(**changes)
    last = "\n  ".join(lines[-5:])
    ending = f" Its last lines:\n  {last}" * bool(last)
    if seen.cut_off:
        raise InputError(f"--capture: no launch was reached. {_cut_off(seen)} {_ALLOW}.{ending}")
    raise InputError(
        f"--capture: the script started no launcher and no known trainer before it "
        f"ended, or in {LIMIT_S} s. Give it the arguments and variables that it needs, or give the "
        "trainer's command itself." + ending
    )


def _cut_off(seen: Seen) -> str:
    """A sentence that names the programs that wanted the network, without their secrets."""

    def shown(words: Sequence[str]) -> str:
        kept = [Path(words[0]).name]
        for before, word in pairwise(words[:5]):
            server = re.match(r"(\w+://)(?:[^/]*@)?([\w.:-]+)", word)
            is_plain = is_harmless(before, word, "/", is_an_argument=True) and "=" not in word
            kept.append(f"{server[1]}{server[2]}/..." if server else word if is_plain else "...")
        return f"`{' '.join(kept)}`"

    names = ", ".join(list(dict.fromkeys(map(shown, seen.cut_off)))[:5])
    return f"The script has no network here, and {names} tried to use it."


def _refuse_gaps(
    seen: Seen, variables: Mapping[str, str], words: Sequence[str], changes: isolation.Changes
) -> None:
    """Refuses a launch with an empty value or file, which a failed download may have left."""
    texts = " ".join([*words, *variables.values()])
    empty = [name for name, value in (*variables.items(), *settings_in(words)) if value == ""]
    blank = (Path(path) for path, text in changes.files.items() if text == "")
    empty += [path.name for path in blank if path.name in texts and path.suffix != ".log"]
    if empty:
        what = empty[0] or "an argument"
        raise InputError(f"--capture: {_cut_off(seen)} Then {what} was empty. {_ALLOW}.")


def _secrets(
    launch: Started, variables: Mapping[str, str], words: Sequence[str], typed: str, copies: Copies
) -> dict[str, str]:
    """The doubtful values by variable, but for the paths of copies and the dated names of runs."""
    others = {k: v for k, v in (_assigned(typed) | dict(launch.env)).items() if _is_theirs(k)}
    secrets = doubtful(variables, words, others, launch.directory)
    for name, value in variables.items():
        lasting = copies.lasting(name, value)
        is_a_copy = lasting.startswith(str(copies.root)) and os.access(lasting, os.F_OK)
        plain = lasting.replace(START, "0").replace(JOB, "0")
        is_plain = is_harmless(name, plain, launch.directory, is_an_argument=True)
        if is_a_copy or (plain != lasting and is_plain):
            secrets.pop(name, None)
    return secrets


def _assigned(script: str) -> dict[str, str]:
    """The plain assignments in a script and in the files that it sources, exported or not."""
    for name in re.findall(r"""(?:^|[\s;&|])(?:source|\.)\s+["']?([^\s"';]+)""", script):
        with suppress(OSError, RuntimeError):
            if (path := Path(os.path.expandvars(name)).expanduser()).is_file():
                script += "\n" + path.read_text(errors="replace")
    return dict(re.findall(r"""(?m)^\s*(?:export +)?(\w+)=["']?([^\s"']+)""", script))


def _as_command(
    launch: Started, before: Mapping[str, str]
) -> tuple[str, dict[str, str], list[str]]:
    """The launch's folder, variables and words. `before` is the script's first environment."""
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
    return directory, variables, [*srun, *words]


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
