"""The arguments of a command that look like checkpoint or output paths."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from tuner.command.launch import Launch, Word
from tuner.command.secrets import words_in_name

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
_READ_NAME = re.compile(r"load|resume|restore|init|pretrained|base|teacher")
_NO_PATH = re.compile(
    r"(?i)|[-+]?[\d.]+(e[-+]?\d+)?|true|false|yes|no|on|off|none|null|auto|/dev/.*|\w+://.*|-.*"
    r"|.*\.(py|sh|ya?ml|toml)"
)
_LONGEST_NAME = 255
FLAG = re.compile(r"--?[A-Za-z][^=]*")
_SETTING = re.compile(r"((?:--?|\+\+?)?[A-Za-z_][\w.-]*)=(.*)", re.DOTALL)


def is_output_name(name: str) -> bool:
    """True if a flag's or variable's name suggests an output path, as `--save-dir` does."""
    return _OUTPUT_NAME.fullmatch(" ".join(words_in_name(name))) is not None


def is_input_name(name: str) -> bool:
    """True if a flag's or variable's name suggests an input, as `--data-path` does."""
    return _INPUT_NAME.search(" ".join(words_in_name(name))) is not None or name.endswith("PATH")


def settings_in(words: Iterable[Word]) -> Iterator[tuple[str, str]]:
    """Yields (flag or key, value) for each word. A word that is no flag's value has the flag ""."""
    texts = (word if isinstance(word, str) else "" for word in words)
    for before, text in pairwise(("", *texts)):
        if match := _SETTING.fullmatch(text):
            yield match[1], match[2]
        else:
            yield before if FLAG.fullmatch(before) and not FLAG.match(text) else "", text


def with_values(words: Sequence[Word], change: Callable[[str, str], str]) -> tuple[Word, ...]:
    """The words with each value that `settings_in` finds replaced by `change(name, value)`."""
    return tuple(
        word.removesuffix(value) + change(name, value) if isinstance(word, str) else word
        for word, (name, value) in zip(words, settings_in(words), strict=True)
    )


def outputs_in(words: Iterable[Word], env: Mapping[str, str]) -> list[str]:
    """The values of the flags and variables that look like output paths."""
    settings = (*env.items(), *settings_in(words))
    return [value for name, value in settings if _is_an_output(name, value)]


def with_outputs_in(scratch: Path, launch: Launch) -> Launch:
    """The launch with its output paths moved to `scratch`, for a sandbox that refuses writes."""
    assert launch.hold is not None
    allowed = [_located(each, launch.directory) for each in launch.hold.may_write]

    def moved(name: str, value: str) -> str:
        if not _is_an_output(name, value):
            return value
        path = _located(value, launch.directory)
        if any(map(path.is_relative_to, allowed)):
            return value
        new = scratch / "outputs" / path.relative_to("/")
        is_a_folder = os.access(f"{path}/", os.F_OK)
        (new if is_a_folder else new.parent).mkdir(parents=True, exist_ok=True)
        return str(new)

    env = {name: moved(name, value) for name, value in launch.env.items()}
    return replace(launch, command=with_values(launch.command, moved), env=env)


def _is_an_output(name: str, value: str) -> bool:
    if _NO_PATH.fullmatch(value) or len(value) > _LONGEST_NAME:
        return False
    words = words_in_name(name)
    is_read = is_input_name(name.lower()) or any(map(_READ_NAME.fullmatch, words))
    # `--logger wandb` and `--checkpoint full` are choices.
    is_a_place = re.search(rf"(^o|out(put)?|save|{_PLACE})$", "".join(words)) or "/" in value
    return is_output_name(name) and bool(is_a_place) and not is_read


def _located(value: str, directory: str | None) -> Path:
    """A value as a normalised path from `directory`, with `~` expanded."""
    expanded = os.path.expanduser(value)  # noqa: PTH111, as `Path`'s raises for an unknown ~user
    return Path(os.path.normpath(Path("/", directory or "", expanded)))
