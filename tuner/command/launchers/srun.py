"""The options of a command's `srun`, and the container that Pyxis starts for it."""

import re
from collections.abc import Sequence
from pathlib import Path

from tuner.command.flags import Flags
from tuner.command.launchers.ranks import long_options
from tuner.errors import InputError

_SWITCH = re.compile(
    r"-[lEkOQsuvXZ]+|-[A-Za-z].+|--\w[\w-]*=.*|--(label|unbuffered|exclusive|exact|overlap|pty|quiet"
    r"|verbose|overcommit|oversubscribe|kill-on-bad-exit|no-kill|contiguous|preserve-env"
    r"|(no-)?container-(mount-home|remap-root|writable|readonly|entrypoint(-log)?))|-K",
    re.DOTALL,
)
SHORT = {"-n": "ntasks", "-c": "cpus-per-task", "-N": "nodes", "-J": "job-name"}


def split_srun(words: Sequence[str]) -> tuple[Flags, list[str]]:
    """Splits the words after `srun` into its options, by their long names, and its command."""
    place = 0
    while place < len(words) and words[place].startswith("-"):
        place += 1 if _SWITCH.fullmatch(words[place]) else 2
    return long_options(words[:place], SHORT), list(words[place:])


def container_of(options: Flags) -> tuple[str, ...]:
    """The Pyxis options among srun's, each as one word. Empty if srun starts no container."""
    if not options.has("container-image", "container-name"):
        return ()
    if options.has("container-save"):
        raise InputError(
            "srun --container-save: every trial would overwrite that image. Remove it."
        )
    values = {name: options.value(name) for name in options.only("*container-*").names}
    return tuple(f"--{name}={value}" if value else f"--{name}" for name, value in values.items())


def workdir_of(container: Sequence[str]) -> str | None:
    """The folder in which the container's command starts; None for the image's own."""
    return Flags(tuple(container)).value("container-workdir")


def on_the_host(container: Sequence[str], directory: Path, name: str) -> Path:
    """Where this machine has the file that a command in `directory` or in a container names."""
    path = Path(workdir_of(container) or directory, name)
    mounts = (Flags(tuple(container)).value("container-mounts") or "").split(",")
    for source, *target in reversed([mount.split(":") for mount in mounts]):
        if target and path.is_relative_to(target[0]):
            return directory / source / path.relative_to(target[0])
    return path
