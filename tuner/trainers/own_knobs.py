"""The spec's own knobs reach any trainer through placeholders, in its command or its `env`."""

import re
from collections.abc import Iterator, Sequence

from tuner.errors import InputError
from tuner.knobs.layout import Layout
from tuner.spec.placeholders import PLACEHOLDER, words_of
from tuner.spec.schema import Spec
from tuner.trainers.launch import Word


def refuse_unused(spec: Spec) -> None:
    texts = [*spec.env.values(), *(spec.trainer.command if spec.trainer else ())]
    used = {match[1] for text in texts for match in PLACEHOLDER.finditer(text)}
    for name in spec.own_knobs.keys() - used:
        raise InputError(
            f"{spec.name}: own_knobs.{name}: nothing takes it. "
            f"Write {{{name}}} in the trainer's command or in `env`."
        )


def fixed_env(spec: Spec) -> dict[str, str]:
    """The spec's variables that no layout changes, for a launch that has no layout."""
    return {name: value for name, value in spec.env.items() if not PLACEHOLDER.search(value)}


def with_own_values(text: str, layout: Layout) -> str:
    values = dict(layout.own)

    def fill(match: re.Match[str]) -> str:
        name, switched = match.groups()
        if name not in values:
            return match[0]
        value = values[name]
        if switched is not None:
            return switched if value else ""
        return str(value).lower() if isinstance(value, bool) else str(value)

    return PLACEHOLDER.sub(fill, text)


def words_with_own_values(words: Sequence[Word], layout: Layout) -> Iterator[Word]:
    for word in words:
        if isinstance(word, str):
            yield from words_of(with_own_values(word, layout), word)
        else:
            yield word
