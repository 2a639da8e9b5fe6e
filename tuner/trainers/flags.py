"""A command's `--flags`. In a name, - and _ are the same."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

from tuner.errors import InputError
from tuner.trainers.launch import File, Word


@dataclass(frozen=True)
class Flags:
    """A program's arguments, read and edited by flag name. A name may be a pattern, as `save-*`."""

    words: tuple[Word, ...]

    def has(self, *patterns: str) -> bool:
        """True if any flag matches one of the patterns."""
        return any(_matches(name, patterns) for name, _ in self._groups())

    def value(self, *names: str) -> str | None:
        """The value of the last flag with one of these names: "" if it is bare, None if absent."""
        found = [words for name, words in self._groups() if _matches(name, names)]
        if not found:
            return None
        _, equals, joined = str(found[-1][0]).partition("=")
        return joined if equals else " ".join(map(str, found[-1][1:]))

    def count(self, *names: str) -> int | None:
        """The flag's value as a whole number, or None if absent. Other text is an input error."""
        value = self.value(*names)
        if value is not None and not re.fullmatch(r"-?\d{1,15}", value):
            raise InputError(f"--{names[0]} must be a whole number, not {value!r}.")
        return None if value is None else int(value)

    def is_on(self, name: str) -> bool:
        """True if the switch is given, either bare or with a true value such as `true` or `1`."""
        return (self.value(name) or str(self.has(name))).lower() in ("true", "t", "yes", "y", "1")

    def without(self, *patterns: str) -> Self:
        """A copy without the flags that match the patterns, nor their values."""
        groups = (words for name, words in self._groups() if not _matches(name, patterns))
        return type(self)(tuple(word for words in groups for word in words))

    def setting(self, settings: Iterable[tuple[str, bool | int | str | File | None]]) -> Self:
        """A copy with these flags set, at the end. True is a bare switch; False or None removes."""
        flags = self
        for name, value in settings:
            words: list[Word] = [] if value is None or value is False else [f"--{name}"]
            if words and value is not True:
                words.append(value if isinstance(value, File) else str(value))
            flags = type(self)((*flags.without(name).words, *words))
        return flags

    def changing(self, settings: Iterable[tuple[str, str | File]]) -> Self:
        """A copy with new values for the flags that are present, spelled as the user has them.

        No flag is added, since the program's parser may know no others.
        """
        values = {name.replace("_", "-"): value for name, value in settings}
        changed: list[Word] = []
        for name, words in self._groups():
            value = values.get(name.replace("_", "-"))
            changed += words if value is None else [f"--{name}", value]
        return type(self)(tuple(changed))

    def _groups(self) -> Iterator[tuple[str, list[Word]]]:
        """Yields each flag's name and its words. The leading words, and `-x`, have the name ""."""
        name, words = "", list[Word]()
        for word in self.words:
            text = word.before if isinstance(word, File) else str(word)
            if text.startswith("--") or re.fullmatch(r"-[A-Za-z](=.*|\d*)", text):
                yield name, words
                name, words = text[2:].partition("=")[0] if text[1] == "-" else "", []
            words.append(word)
        yield name, words


def _matches(name: str, patterns: Sequence[str]) -> bool:
    name = name.replace("_", "-")
    return bool(name) and any(fnmatchcase(name, each.replace("_", "-")) for each in patterns)
