"""What each rank runs: a command, an environment and files. Trials and exports share it."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Python:
    """In a command: the interpreter of the node that runs it."""


@dataclass(frozen=True)
class File:
    """In a command: the path at which the node has written one of the launch's files."""

    name: str


Word = str | Python | File


@dataclass(frozen=True)
class Launch:
    command: tuple[Word, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    # A module that is safe to import before forking. With one, `Python -m ...` starts warm.
    preload: str | None = None
