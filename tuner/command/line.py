"""Parses the command that a user trains with into its launcher and one rank's command."""

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tuner.command.flags import Flags
from tuner.command.launchers import accelerate
from tuner.command.launchers.front_ends import FRONT_ENDS, ToolCall, front_end_of
from tuner.command.launchers.ranks import deepspeed_env, launcher_of, long_options
from tuner.command.launchers.srun import container_of, on_the_host, split_srun
from tuner.errors import InputError
from tuner.spec.schema import Launcher

_PYTHON = re.compile(r"python[\d.]*")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
# The last form is pip's and uv's for a long path, where the Python is beside the command.
_SHEBANG = re.compile(r"#! ?(?:(/\S*/python[\d.]*)|\S*/env (python[\d.]*)|/bin/sh\n'''exec')\s")
LAUNCHERS = ("torchrun", "deepspeed", "accelerate")
_LAUNCHER_MODULES = (
    *("torch.distributed.run", "torch.distributed.launch"),
    *("deepspeed.launcher.runner", "accelerate.commands.launch"),
)
_DEEPSPEED_SHORT = {"-i": "include", "-e": "exclude", "-H": "hostfile"}
_LAUNCHER_SWITCH = re.compile(
    r"-q|--.*=.*|--(standalone|no.python|use.env|virtual.local.rank|no.local.rank|no.ssh(.check)?"
    r"|force.multi|save.pid|bind.cores.to.rank|quiet|multi.gpu|cpu|debug|same.network|use.\w+)"
)


@dataclass(frozen=True)
class CommandLine:
    """A user's training command, split into variables, prefix, launcher and one rank's command."""

    env: dict[str, str]
    prefix: tuple[str, ...]
    command: tuple[str, ...]  # for one rank
    launcher: Launcher
    ranks: int | None  # how many the launcher would have started, if the command says
    directory: Path
    answer: Mapping[str, Any] = field(default_factory=dict)  # the trainer's own, if it was asked
    named: Mapping[str, str] = field(default_factory=dict)  # a script's settings, by knob

    def located(self, name: str) -> Path:
        """Where this machine has a file that the command names."""
        return on_the_host(self.launcher.container, self.directory, name)

    @property
    def program(self) -> str:
        """The script or the module that the command runs."""
        return split_command(self.command)[0][-1]

    @property
    def is_readable(self) -> bool:
        """True if the command runs Python, so its flags are the trainer's and not a wrapper's."""
        return is_python(self.command[0]) or self.command[0].endswith(".py")

    @property
    def flags(self) -> Flags:
        """The arguments after the script or the module."""
        return split_command(self.command)[1]


def split_command(command: Sequence[str]) -> tuple[tuple[str, ...], Flags]:
    """Splits a command into the interpreter with its program, and the program's arguments."""
    length = 1
    if is_python(command[0]):
        places = (n for n in range(1, len(command)) if command[n - 1] not in ("-W", "-X"))
        length = next((n + 1 for n in places if not command[n].startswith("-")), len(command))
    return tuple(command[:length]), Flags(tuple(command[length:]))


def is_python(word: str) -> bool:
    """True if the word is a Python interpreter's name or path."""
    return _PYTHON.fullmatch(Path(word).name) is not None


def is_launcher(words: Sequence[str]) -> bool:
    """True if the words start with a program that starts ranks, other than a scheduler's."""
    name = Path(words[0]).name
    if name in LAUNCHERS:
        return name != "accelerate" or "launch" in words[1:2]
    return front_end_of(words) is not None or split_command(words)[0][-1] in _LAUNCHER_MODULES


def parse_command(
    words: Sequence[str], prefix: Sequence[str], directory: Path, container: Sequence[str] = ()
) -> CommandLine:
    """Parses a command that runs in `directory`, behind `prefix` or in a Pyxis `container`."""
    env: dict[str, str] = {}
    rest, srun = list(words), None
    if len(rest) > 1 and rest[0] == "env" and rest[1].startswith("--chdir="):
        directory = directory / rest.pop(1).partition("=")[2]
    rest = _past_assignments(rest, env)
    if rest and Path(rest[0]).name == "srun":
        srun, rest = split_srun(rest[1:])
        exported = map(_ASSIGNMENT.fullmatch, (srun.value("export") or "").split(","))
        env |= {match[1]: match[2] for match in exported if match}
        rest, container = _past_assignments(rest, env), container_of(srun) or container
    if not rest:
        raise InputError("the command is empty. Give the one that you train with, after `--`.")
    if Path(rest[0]).name in ("mpirun", "mpiexec", "sbatch", "qsub"):
        raise InputError(
            f"tune starts the ranks itself. Give what follows {rest[0]}'s options; for a batch "
            "script, use --capture -- bash SCRIPT."
        )
    if [Path(rest[0]).name, *rest[1:2]] == ["ray", "job"]:
        raise InputError("`ray job` submits a Ray driver. tune can tune only ranks that it starts.")
    if rest[0].endswith(".py") and not (prefix or container or _found(rest[0], directory)):
        rest = [sys.executable, *rest]  # it cannot run by itself
    start = next((n for n in range(len(rest)) if is_python(rest[n]) or is_launcher(rest[n:])), 0)
    prefix, (first, *rest) = (*prefix, *rest[:start]), rest[start:]
    located = partial(on_the_host, container, directory)
    python = partial(_interpreter, first, directory, is_looked_up=not (prefix or container))
    if as_launcher := front_end_of([first, *rest]):
        call = ToolCall(rest[0], rest[1:], env, located, lambda: [*prefix, python()])
        first, *rest = as_launcher(call)
    head, _ = split_command([first, *rest])
    program = Path(first).name if Path(first).name in LAUNCHERS else None
    program = program or (head[-1] if head[-1] in _LAUNCHER_MODULES else None)
    options, visible = Flags(()), env.get("CUDA_VISIBLE_DEVICES", "")
    ranks = _number(srun, "ntasks") if srun else None
    if program:
        options, rest = _past_launcher(rest[len(head) - 1 :], first)
        if program.startswith("accelerate"):
            options = accelerate.over_file(options, env, located)
            env |= accelerate.accelerate_env(options)
        ranks = _ranks_of(options, visible)
    launcher = launcher_of(program, options, srun, visible)
    launcher = launcher.model_copy(update={"container": tuple(container)})
    if launcher.name == "deepspeed":
        env |= deepspeed_env(options, directory)
    if options.has("no-python"):  # what follows is a whole command for one rank
        inner = parse_command(rest, prefix, directory, container)
        return CommandLine(env | inner.env, inner.prefix, inner.command, launcher, ranks, directory)
    if not (program or prefix or container) and (own := _package_command(first, directory)):
        ranks = ranks or _ranks_of(Flags(tuple(rest)).only("nproc-per-node"), "")  # as torchrun's
        return CommandLine(env, prefix, (*own, *rest), launcher, ranks, directory)
    return CommandLine(env, prefix, (python(), *rest), launcher, ranks, directory)


def _package_command(name: str, directory: Path) -> tuple[str, str] | None:
    """The Python and the file of a command that a package has installed, if this is one."""
    path = None if Path(name).name in (*LAUNCHERS, *FRONT_ENDS) else _found(name, directory)
    if path is None or path.suffix == ".py" or not os.access(path, os.R_OK):
        return None
    with path.open(errors="replace") as program:
        named = _SHEBANG.match(program.read(1000))
    python = named and _found(named[1] or named[2] or str(path.with_name("python")), directory)
    return (str(python), str(path)) if python else None


def _interpreter(first: str, directory: Path, *, is_looked_up: bool) -> str:
    """The program that starts a rank: the command's first word, or the Python of its launcher.

    It is looked up here, since a node's PATH or a batch job's need not be this shell's. Behind a
    prefix, which has its own PATH, it is not.
    """
    starts_ranks = Path(first).name in (*LAUNCHERS, *FRONT_ENDS)
    python = str(Path(first).with_name("python")) if starts_ranks else first
    if not is_looked_up:
        return python
    launcher = _found(first, directory) if starts_ranks else None
    beside = launcher.with_name("python") if launcher else None
    path = beside if beside and beside.exists() else _found(python, directory)
    if path is None:
        raise InputError(f"cannot run {python}: it is not found. Activate it, or give its path.")
    return str(path)


def _found(program: str, directory: Path) -> Path | None:
    """The program's absolute path, from the PATH or else tune's own environment; or None.

    Links are not resolved, since a venv's python is one.
    """
    folders = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    found = shutil.which(directory / program if "/" in program else program, path=folders)
    return Path(found).absolute() if found else None


def _past_assignments(words: list[str], env: dict[str, str]) -> list[str]:
    """Moves leading `NAME=value` words into `env`, and returns the other words."""
    words = words[1:] if words[:1] == ["env"] else words
    while words and (match := _ASSIGNMENT.fullmatch(words[0])):
        env[match[1]], words = match[2], words[1:]
    return words


def _past_launcher(words: list[str], name: str) -> tuple[Flags, list[str]]:
    """Splits the words after the launcher `name` into its options and what it runs."""
    end = int(words[:1] == ["launch"])  # where the options end, as far as we can tell
    while end < len(words) and words[end].startswith("-"):
        end += 1 if _LAUNCHER_SWITCH.fullmatch(words[end]) else 2
    if (options := long_options(words[:end], _DEEPSPEED_SHORT)).has("no-python"):
        return options, words[end:]
    for place, word in enumerate(words):
        options = long_options(words[:place], _DEEPSPEED_SHORT)
        length = 2 if word in ("-m", "--module") else word.endswith(".py") and word[0] != "-"
        if length:
            head, rest = words[place : place + length], words[place + length :]
            rest = rest[1:] if rest[:1] == ["--"] else rest  # the launcher's own parser drops it
            return options, [*(["-m", *head[1:]] if length == 2 else head), *rest]
    raise InputError(f"no Python script or `-m MODULE` follows {name}. Name one.")


def _number(options: Flags, *names: str) -> int | None:
    """An option's value if it is a plain number, and None for any other, such as `auto`."""
    value = options.value(*names) or ""
    return int(value) if re.fullmatch(r"\d{1,7}", value) else None


def _ranks_of(launcher: Flags, visible: str) -> int | None:
    """The ranks that a launcher with these options starts; `visible` is CUDA_VISIBLE_DEVICES."""
    hosts = (launcher.value("include") or "").split("@")
    if all(":" in host for host in hosts):
        return sum(len(host.split(",")) for host in hosts)
    visible_gpus = len(visible.split(",")) if visible else None
    per_node = _number(launcher, "nproc-per-node", "num-gpus") or visible_gpus
    nodes = _number(launcher, "nnodes", "num-nodes") or 1
    return _number(launcher, "num-processes") or (per_node and per_node * nodes)
