"""What a trainer is asked about its job. study/asking.py runs it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tuner.command.flags import Flags


@dataclass(frozen=True)
class Question:
    """How to run a trainer so that it only answers."""

    instrument: str  # the probe's module that answers
    library: str  # that the user's Python must have
    flags: Flags  # the user's, under a trial's guards
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    packages: tuple[str, ...] = ()  # that switches need; the answer lists those that are installed
