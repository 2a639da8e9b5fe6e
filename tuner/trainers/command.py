"""The command that a user runs today, taken apart. Its launcher is dropped."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner.errors import InputError
from tuner.trainers.flags import Flags

_PYTHON = re.compile(r"python[\d.]*")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_LAUNCHERS = ("torchrun", "deepspeed", "accelerate")
_LAUNCHER_MODULES = (
    *("torch.distributed.run", "torch.distributed.launch"),
    *("deepspeed.launcher.runner", "accelerate.commands.launch"),
)
_SRUN_SWITCH = re.compile(
    r"-[lEkOQsuvXZ]+|-[A-Za-z].+|--\w[\w-]*=.*|--(label|unbuffered|exclusive|exact|overlap|pty|quiet"
    r"|verbose|overcommit|oversubscribe|kill-on-bad-exit|no-kill|contiguous|preserve-env"
    r"|(no-)?container-(mount-home|remap-root|writable|entrypoint))|-K",
    re.DOTALL,
)


@dataclass(frozen=True)
class CommandLine:
    env: dict[str, str]
    prefix: tuple[str, ...]
    command: tuple[str, ...]  # for one rank
    launcher: Flags  # the options of the launcher that was dropped
    ranks: int | None  # that the launcher would have started
    directory: Path

    @property
    def program(self) -> str:
        """The script or the module."""
        return self.command[_head_length(self.command) - 1]

    @property
    def flags(self) -> Flags:
        return split_command(self.command)[1]


def split_command(command: Sequence[str]) -> tuple[tuple[str, ...], Flags]:
    """The interpreter with its program, and the program's own arguments."""
    length = _head_length(command)
    return tuple(command[:length]), Flags(tuple(command[length:]))


def is_python(word: str) -> bool:
    return _PYTHON.fullmatch(Path(word).name) is not None


def parse_command(words: Sequence[str], prefix: Sequence[str], directory: Path) -> CommandLine:
    env: dict[str, str] = {}
    rest, tasks = _past_assignments(list(words), env), None
    if rest and Path(rest[0]).name == "srun":
        rest, tasks = _past_srun(rest[1:])
        rest = _past_assignments(rest, env)
    if not rest:
        raise InputError("the command is empty. Give the one that you train with, after `--`.")
    if Path(rest[0]).name in ("mpirun", "mpiexec", "sbatch", "qsub"):
        raise InputError(f"tune starts the ranks itself. Give what follows {rest[0]}'s options.")
    if rest[0].endswith(".py") and not prefix and not _found(rest[0], directory):
        rest = [sys.executable, *rest]  # it cannot run by itself
    starts = (n for n, word in enumerate(rest) if is_python(word) or Path(word).name in _LAUNCHERS)
    start = next(starts, 0)
    prefix, (first, *rest) = (*prefix, *rest[:start]), rest[start:]
    is_launcher = Path(first).name in _LAUNCHERS
    python = str(Path(first).with_name("python")) if is_launcher else first
    if not prefix:  # a node's PATH, or a batch job's, need not be this shell's
        beside = is_launcher and (found := _found(first, directory)) and found.with_name("python")
        python = str(beside) if beside and beside.exists() else _located(python, directory)
    launcher = Flags(())
    head, _ = split_command([first, *rest])
    if is_launcher or head[-1] in _LAUNCHER_MODULES:
        launcher, rest = _past_launcher(rest[len(head) - 1 :], first)
    ranks = tasks
    if is_launcher or launcher.words:
        ranks = _ranks_of(launcher, env.get("CUDA_VISIBLE_DEVICES", ""))
    return CommandLine(env, prefix, (python, *rest), launcher, ranks, directory)


def _head_length(command: Sequence[str]) -> int:
    if not is_python(command[0]):
        return 1
    for place, word in enumerate(command[1:], 1):
        if not word.startswith("-") and command[place - 1] not in ("-W", "-X"):
            return place + 1
    return len(command)


def _past_assignments(words: list[str], env: dict[str, str]) -> list[str]:
    words = words[1:] if words[:1] == ["env"] else words
    while words and (match := _ASSIGNMENT.fullmatch(words[0])):
        env[match[1]], words = match[2], words[1:]
    return words


def _past_srun(words: list[str]) -> tuple[list[str], int | None]:
    place = 0
    while place < len(words) and words[place].startswith("-"):
        place += 1 if _SRUN_SWITCH.fullmatch(words[place]) else 2
    if any(word.startswith("--container-image") for word in words[:place]):
        raise InputError(
            "srun --container-image cannot be replaced. Start the container with a prefix "
            "instead, as in `apptainer exec --nv IMAGE python ...`."
        )
    tasks = re.search(r"(?:^| )(?:-n ?|--ntasks[ =])(\d{1,7})\b", " ".join(words[:place]))
    return words[place:], int(tasks[1]) if tasks else None


def _past_launcher(words: list[str], name: str) -> tuple[Flags, list[str]]:
    for place, word in enumerate(words):
        if word in ("-m", "--module"):
            return Flags(tuple(words[:place])), ["-m", *words[place + 1 :]]
        if word.endswith(".py") and not word.startswith("-"):
            return Flags(tuple(words[:place])), words[place:]
    raise InputError(f"no Python script or `-m MODULE` follows {name}. Name one.")


def _ranks_of(launcher: Flags, visible: str) -> int | None:
    def size(*names: str) -> int | None:
        value = launcher.value(*names) or ""
        return int(value) if re.fullmatch(r"\d{1,7}", value) else None

    hosts = (launcher.value("include") or "").split("@")
    if all(":" in host for host in hosts):
        return sum(len(host.split(",")) for host in hosts)
    each = size("nproc-per-node", "num-gpus") or (len(visible.split(",")) if visible else None)
    return size("num-processes") or (each and each * (size("nnodes", "num-nodes") or 1))


def _found(program: str, directory: Path) -> Path | None:
    """On the PATH, or else in tune's own environment. Links are kept: a venv's python is one."""
    folders = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    found = shutil.which(directory / program if "/" in program else program, path=folders)
    return Path(found).absolute() if found else None


def _located(program: str, directory: Path) -> str:
    found = _found(program, directory)
    if found is None:
        raise InputError(f"cannot run {program}: it is not found. Activate it, or give its path.")
    return str(found)
