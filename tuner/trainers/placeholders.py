"""Placeholders, filled in for one launch: tune's own such as {mbs}, and the spec's own knobs."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tuner.errors import InputError
from tuner.knobs.layout import CORE_BY_NAME, SYNONYMS, Layout
from tuner.spec.fields import PLACEHOLDER, words_of
from tuner.spec.schema import Spec
from tuner.trainers import deepspeed_json
from tuner.trainers.launch import File, Word

_FILES = {"deepspeed_config": deepspeed_json.FILE.name, "scratch": "scratch"}
NAMES = (*CORE_BY_NAME, *SYNONYMS, "gpus", "micro_batches", "steps", *_FILES)


def names_in(words: Iterable[str]) -> dict[str, bool]:
    """Each with whether it is a switch."""
    matches = (match for word in words for match in PLACEHOLDER.finditer(word))
    return {match[1]: match[2] is not None for match in matches}


def has_placeholder(text: str) -> bool:
    return not names_in([text]).keys().isdisjoint(NAMES)


def values_of(layout: Layout, gpus: int, steps: int) -> dict[str, object]:
    x = layout.effective()
    derived = {word: getattr(x, name) for word, name in SYNONYMS.items()}
    derived |= {"gpus": gpus, "micro_batches": x.micro_batches, "steps": steps}
    return {name: value for name, value in (x.as_dict() | derived).items() if name in NAMES}


def filled_words(words: Iterable[str], values: Mapping[str, object]) -> Iterator[Word]:
    for word in words:
        if name := next((name for name in _FILES if f"{{{name}}}" in word), None):
            before, _, after = word.partition(f"{{{name}}}")
            yield File(_FILES[name], filled(before, values), filled(after, values))
        else:
            yield from words_of(filled(word, values), word)


def filled(text: str, values: Mapping[str, object]) -> str:
    """Any other braces stay, those of the spec's own knobs among them."""

    def fill(match: re.Match[str]) -> str:
        name, switched = match.groups()
        if name in _FILES:
            raise InputError(f"trainer: {{{name}}} is a path, and can stand only in an argument.")
        if name not in values:
            return match[0]
        if switched is None:
            return str(values[name]).lower()
        return switched if values[name] != getattr(CORE_BY_NAME.get(name), "default", 1) else ""

    return PLACEHOLDER.sub(fill, text)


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
