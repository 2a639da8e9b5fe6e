"""A command's `--flags`. In a name, - and _ are the same."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from typing import Self

from tuner.command.launch import File, Word
from tuner.command.shell import is_among
from tuner.errors import InputError

_SHORT = re.compile(r"-[A-Za-z](=.*|\d*)")


@dataclass(frozen=True)
class Flags:
    """A program's arguments, read and edited by flag name. A name may be a pattern, as `save-*`."""

    words: tuple[Word, ...]

    @classmethod
    def of(cls, settings: Mapping[str, object]) -> Self:
        """A config's settings as flags of the form `--name=value`. None is left out."""
        texts = {
            name: value if isinstance(value, str) else json.dumps(value, default=str)
            for name, value in settings.items()
            if value is not None
        }
        return cls(tuple(f"--{name}={text}" for name, text in texts.items()))

    @property
    def names(self) -> list[str]:
        """The flags' names as they are spelled, each once and in order."""
        return list(dict.fromkeys(name for name, _ in self._groups if name))

    def only(self, *patterns: str) -> Self:
        """A copy with only the flags that match the patterns, and their values."""
        matches = _matcher(patterns)
        return self._of_groups([group for group in self._groups if matches(group[0])])

    def has(self, *patterns: str) -> bool:
        """True if any flag matches one of the patterns."""
        matches = _matcher(patterns)
        return any(matches(name) for name, _ in self._groups)

    def value(self, *names: str) -> str | None:
        """The value of the last flag with one of these names: "" if it is bare, None if absent."""
        matches = _matcher(names)
        words = next((words for name, words in reversed(self._groups) if matches(name)), None)
        if words is None:
            return None
        _, equals, joined = str(words[0]).partition("=")
        return joined if equals else " ".join(map(str, words[1:]))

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
        matches = _matcher(patterns)
        kept = [group for group in self._groups if not matches(group[0])]
        return self if len(kept) == len(self._groups) else self._of_groups(kept)

    def setting(self, settings: Iterable[tuple[str, object]]) -> Self:
        """A copy with these flags set, at the end. True is a bare switch; False or None removes."""
        values = dict(settings)
        groups = list(self.without(*values)._groups)
        for name, value in values.items():
            if value is True:
                groups.append((name, [f"--{name}"]))
            elif value is not None and value is not False:
                word = value if isinstance(value, File) else str(value)
                groups.append((name, [f"--{name}", *(value if type(value) is tuple else [word])]))
        return self._of_groups(groups)

    def changing(self, settings: Iterable[tuple[str, str | File]]) -> Self:
        """A copy with new values for the flags that are present, spelled as the user has them.

        No flag is added, since the program's parser may know no others.
        """
        values = {name.replace("_", "-"): value for name, value in settings}
        changed: list[Word] = []
        for name, words in self._groups:
            value = values.get(name.replace("_", "-"))
            changed += words if value is None else [f"--{name}", value]
        return type(self)(tuple(changed))

    def _of_groups(self, groups: list[tuple[str, list[Word]]]) -> Self:
        flags = type(self)(tuple(chain.from_iterable([words for _, words in groups])))
        vars(flags)["_groups"] = groups  # so that it need not split them again
        return flags

    @cached_property
    def _groups(self) -> list[tuple[str, list[Word]]]:
        """Each flag's name and its words. The leading words, and `-x`, have the name ""."""
        groups: list[tuple[str, list[Word]]] = [("", [])]
        for word in self.words:
            text = word.before if isinstance(word, File) else str(word)
            if text.startswith("--"):
                groups.append((text[2:].partition("=")[0], []))
            elif _SHORT.fullmatch(text):
                groups.append(("", []))
            groups[-1][1].append(word)
        return groups


@cache
def _matcher(patterns: tuple[str, ...]) -> Callable[[str], bool]:
    """Tells if a name matches one of the patterns. A space's commands ask millions of times."""
    plain = [each.replace("_", "-") for each in patterns]
    return cache(lambda name: bool(name) and is_among(name.replace("_", "-"), plain))
