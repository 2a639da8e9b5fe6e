"""The arguments of a command that look like checkpoint or output paths."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tuner.spec.job import Job
from tuner.trainers.launch import Launch, Word
from tuner.trainers.secrets import words_in_name

# Files by which trainers find their last checkpoint.
POINTERS = ("latest", "latest_checkpointed_iteration.txt", "last.ckpt")
_WRITTEN = (
    r"sav(e|es|ed|ing)|ch?kpts?|checkpoint(s|er)?|out(put)?s?|log(s|ging|ger)?|dump|results?|tb"
    r"|tensorboard|snapshots?|export|artifacts?|resume|restore|load|dest(ination)?|metrics"
)
_PLACE = r"dir(ectory|path)?|path|file(name|path)?|folder|root|prefix|to|from|location"
_OWNER = r"work(ing)?|runs?|exp(eriment)?s?|model|root|job|wandb|train|project"
_OUTPUT_NAME = re.compile(
    rf"o|(.* )?({_WRITTEN})(( .*)? ?({_PLACE})| model)?|(.* )?({_OWNER}) ?(dir|folder)|workspace"
)
_INPUT_NAME = re.compile(r"\b(data(set)?s?|cache|config|cfg|tokenizer|vocab|input)\b")
_OUTPUT_VALUE = re.compile(
    r"(?i)(.*/)?[^/]*(ckpt|checkpoint)[^/]*(/.*)?|.*\.(pt|pth|safetensors)"
    r"|(.*/)?(out(put)?s?|results?|runs|logs?|save[sd]?|experiments)([_-][^/]*)?(/[^/]*)?/?"
)
_NO_PATH = re.compile(
    r"(?i)|[-+]?[\d.]+(e[-+]?\d+)?|true|false|yes|no|on|off|none|null|auto|/dev/.*|\w+://.*"
    r"|.*\.(py|sh|ya?ml|toml)"
)
_SETTING = re.compile(r"((?:--?|\+\+?)?[A-Za-z_][\w.-]*)=(.*)", re.DOTALL)


@dataclass(frozen=True)
class OutputPath:
    """A path in a user's command that a trial might write to."""

    name: str  # the flag or the variable; for a positional argument, the word itself
    path: Path

    @property
    def warning(self) -> str:
        """The warning that trials get this path unchanged."""
        return (
            f"Warning: {self.name} looks like a checkpoint or output path, and trials get it as it "
            f"is ({self.path}). Override it in trainer.trial_args, as with {{scratch}}. "
            "If a trial changes a file there, the study stops"
        )


def is_output_name(name: str) -> bool:
    """True if a flag's or variable's name suggests an output path, as `--save-dir` does."""
    return _OUTPUT_NAME.fullmatch(" ".join(words_in_name(name))) is not None


def is_input_name(name: str) -> bool:
    """True if a flag's or variable's name suggests an input, as `--data-path` does."""
    return _INPUT_NAME.search(" ".join(words_in_name(name))) is not None or name.endswith("PATH")


def settings_in(words: Iterable[Word]) -> Iterator[tuple[str, Word]]:
    """Yields (flag or key, value) for each value. A positional argument has the flag ""."""
    flag = ""
    for word in words:
        if isinstance(word, str) and (match := _SETTING.fullmatch(word)):
            yield match[1], match[2]
        elif isinstance(word, str) and re.match(r"--?[A-Za-z]", word):
            flag = word
            continue
        else:
            yield flag, word
        flag = ""


def unguarded_outputs(job: Job, launch: Launch) -> list[OutputPath]:
    """The output paths that a template's trial gets as the user wrote them.

    Known trainers have guards, so they have none.
    """
    command = job.spec.trainer
    if command is None or command.kind != "template":
        return []
    overridden = {_key(word.partition("=")[0]) for word in command.trial_args}
    allowed = [_located(each, command.directory) for each in command.may_write]
    words = [*launch.prefix, *launch.command[1:]]
    # A whole line in one word, as after `bash -c`.
    lines = [re.findall(r"""[^\s'";&|<>]+""", w) for w in words if isinstance(w, str) and " " in w]
    settings = [*launch.env.items(), *(s for each in (words, *lines) for s in settings_in(each))]
    found = [
        OutputPath(name or value, path)
        for name, value in settings
        if isinstance(value, str) and not _NO_PATH.fullmatch(value)
        if not (name and _key(name) in overridden) and value not in command.trial_args
        if _is_output(name, value, path := _located(value, command.directory))
        if not any(path.is_relative_to(each) for each in allowed)
    ]
    return list(dict.fromkeys(found))


def _is_output(name: str, value: str, path: Path) -> bool:
    """True if the setting's name, its value or the files at `path` suggest an output."""
    if is_output_name(name):
        return True
    if is_input_name(name) or (" " in value and not _exists(path)):
        return False
    return bool(_OUTPUT_VALUE.fullmatch(value)) or any(_exists(path / p) for p in POINTERS)


def _exists(path: Path) -> bool:
    return os.access(path, os.F_OK)  # `Path.exists` raises for a word that is too long for a name


def _key(name: str) -> tuple[str, ...]:
    """A name in a form that ignores its case and punctuation."""
    return tuple(words_in_name(name))


def _located(value: str, directory: str) -> Path:
    """A value as a normalised path from `directory`, with `~` expanded."""
    expanded = os.path.expanduser(value)  # noqa: PTH111, as `Path`'s raises for an unknown ~user
    return Path(os.path.normpath(Path(directory, expanded)))
