"""What each rank runs: a command, an environment and files. Trials and exports share it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from tuner.command.secrets import references_in, revealed
from tuner.probe.loading import write_probe
from tuner.sandbox.hold import Hold


@dataclass(frozen=True)
class Python:
    """A command's word for the launch's Python interpreter, or else that of the node."""


@dataclass(frozen=True)
class File:
    """A command's word for the path at which the node has written one of the launch's files.

    A name that is not among those files is a scratch path, which is removed when the launch ends.
    """

    name: str
    before: str = ""  # the rest of its word, as in `--config=`
    after: str = ""


Word = str | Python | File
Instruments = Mapping[str, Mapping[str, Any]]  # modules of the probe, each with its settings
OVERRIDES = "sitecustomize.py"  # a file that puts the launch's folder on PYTHONPATH
PROBE_FOLDER = "probe"  # beside a launch's files


@dataclass(frozen=True)
class RankArgument:
    """The argument `flag=LOCAL_RANK`, which some launchers put after the script."""

    position: int  # among the command's words
    flag: str


@dataclass(frozen=True)
class Launch:
    """What each rank runs: a command, its environment, and the files that it reads."""

    command: tuple[Word, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    # A module that is safe to import before forking. With one, `Python -m ...` starts warm.
    preload: str | None = None
    python: str | None = None
    prefix: tuple[str, ...] = ()
    directory: str | None = None  # None is where tune, or the script, was started
    secrets: tuple[str, ...] = ()  # variables to pass on, whose values are never written down
    samples_memory: bool = False
    defaults: Mapping[str, str] = field(default_factory=dict)  # for variables that the shell lacks
    # Variables that differ by rank. A value may use $RANK and the like, or $own_gpu.
    rank_env: Mapping[str, str] = field(default_factory=dict)
    rank_argument: RankArgument | None = None
    probe: Instruments | None = None  # with no instrument, the probe still sets its guards
    container: tuple[str, ...] = ()  # srun's options for Pyxis
    # Of each short step, where the flags fix them and the log does not say. The last repeats.
    micro_batches: tuple[int, ...] = ()
    hold: Hold | None = None  # None runs it outside the sandbox
    edits: tuple[str, ...] = ()  # the changes to the script that would stand in for `OVERRIDES`
    is_alone: bool = False  # it is no rank, and gets no variable such as RANK

    @property
    def chosen_defaults(self) -> dict[str, str]:
        """The defaults without torchrun's own bookkeeping."""
        bookkeeping = ("TORCHELASTIC_", "ROLE_")
        return {k: v for k, v in self.defaults.items() if not k.startswith(bookkeeping)}

    @property
    def chosen_env(self) -> dict[str, str]:
        """The variables that are the same on every rank."""
        return {**self.chosen_defaults, **self.env}

    @property
    def needed_secrets(self) -> tuple[str, ...]:
        """The secret variables that ranks need: those passed on, and those its text refers to."""
        texts = [*self.spelled(PurePath(), ""), *self.env.values(), *self.files.values()]
        return tuple(dict.fromkeys([*self.secrets, *references_in(texts)]))

    def write_files(self, folder: Path, env: Mapping[str, str]) -> None:
        """Writes the launch's files and its probe to `folder`, with the secrets from `env`."""
        for name, stored in self.files.items():
            content = revealed(stored, env, is_json=name.endswith(".json"))
            (folder / name).write_text(content, encoding="utf-8")
        if self.probe is not None:
            write_probe(folder / PROBE_FOLDER, self.probe)

    def python_folders(self, folder: Path) -> list[str]:
        """What goes before the user's PYTHONPATH: the probe, and then the overrides."""
        wanted = {folder / PROBE_FOLDER: self.probe is not None, folder: OVERRIDES in self.files}
        return [str(each) for each, is_wanted in wanted.items() if is_wanted]

    def probe_env(self, folder: Path, env: Mapping[str, str]) -> dict[str, str]:
        """The PYTHONPATH with those folders, if there are any."""
        own = self.python_folders(folder)
        paths = filter(None, [*own, env.get("PYTHONPATH")])
        return {"PYTHONPATH": os.pathsep.join(paths)} if own else {}

    def words(self, local_rank: str | None) -> list[Word]:
        """One rank's command. With `local_rank` None, the rank argument is left out."""
        words = list(self.command)
        if self.rank_argument and local_rank is not None:
            words.insert(self.rank_argument.position, f"{self.rank_argument.flag}={local_rank}")
        return words

    def spelled(
        self, folder: PurePath, own_python: str, local_rank: str | None = None
    ) -> list[str]:
        """One rank's prefix and command as strings, with the launch's files in `folder`.

        `own_python` is the interpreter where the launch names none.
        """

        def spell(word: Word) -> str:
            if isinstance(word, File):
                return f"{word.before}{folder / word.name}{word.after}"
            return (self.python or own_python) if isinstance(word, Python) else word

        return [*self.prefix, *map(spell, self.words(local_rank))]


def placement(rank: int, ranks_per_node: int, world_size: int) -> dict[str, int]:
    """The variables that tell a rank its place in the job. Exported scripts set the same."""
    return {
        "RANK": rank,
        "LOCAL_RANK": rank % ranks_per_node,
        "GROUP_RANK": rank // ranks_per_node,
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": ranks_per_node,
        "LOCAL_SIZE": ranks_per_node,  # DeepSpeed's name for it
        "GROUP_WORLD_SIZE": world_size // ranks_per_node,
    }
