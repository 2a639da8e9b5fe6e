"""Placeholders, filled in for one launch: tune's own such as {mbs}, and the spec's own knobs."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from tuner.command import deepspeed_json
from tuner.command.launch import File, Word
from tuner.errors import InputError
from tuner.knobs.layout import CORE_BY_NAME, SYNONYMS, Layout
from tuner.spec.fields import PLACEHOLDER, words_of
from tuner.spec.schema import Spec

_FILES = {"deepspeed_config": deepspeed_json.FILE.name, "scratch": "scratch"}
NAMES = (*CORE_BY_NAME, *SYNONYMS, "gpus", "micro_batches", "steps", *_FILES)


def names_in(words: Iterable[str]) -> dict[str, bool]:
    """Maps each placeholder's name in the words to whether it is a switch, `{name?text}`."""
    matches = (match for word in words for match in PLACEHOLDER.finditer(word))
    return {match[1]: match[2] is not None for match in matches}


def has_placeholder(text: str) -> bool:
    """True if the text has one of tune's placeholders. The spec's own knobs do not count."""
    return not names_in([text]).keys().isdisjoint(NAMES)


def values_of(layout: Layout, gpus: int, steps: int) -> dict[str, object]:
    """The values of tune's placeholders for a layout, by name. Paths are not among them."""
    x = layout.effective()
    derived = {word: getattr(x, name) for word, name in SYNONYMS.items()}
    derived |= {"gpus": gpus, "micro_batches": x.micro_batches, "steps": steps}
    return {name: value for name, value in (x.as_dict() | derived).items() if name in NAMES}


def filled_words(
    words: Iterable[str], values: Mapping[str, object], layout: Layout
) -> Iterator[Word]:
    """The words with tune's placeholders filled in, and then those of the layout's own knobs."""
    for word in words:
        if name := next((name for name in _FILES if f"{{{name}}}" in word), None):
            ends = word.partition(f"{{{name}}}")[::2]
            yield File(_FILES[name], *(with_own_values(filled(x, values), layout) for x in ends))
        else:
            for part in words_of(filled(word, values), word):
                yield from words_of(with_own_values(part, layout), part)


def filled(text: str, values: Mapping[str, object]) -> str:
    """Fills in tune's placeholders. Other braces stay, those of the spec's own knobs among them."""
    for name in names_in([text]):
        if name in _FILES:
            raise InputError(f"trainer: {{{name}}} is a path, and can stand only in an argument.")
    defaults = {name: knob.default for name, knob in CORE_BY_NAME.items()}
    return _substituted(text, values, is_on=lambda name: values[name] != defaults.get(name, 1))


def with_own_values(text: str, layout: Layout) -> str:
    """Fills in the placeholders of the layout's own knobs."""
    values = dict(layout.own)
    return _substituted(text, values, is_on=lambda name: bool(values[name]))


def _substituted(text: str, values: Mapping[str, object], is_on: Callable[[str], bool]) -> str:
    """Replaces `{name}` with its value, and `{name?text}` with its text if `is_on(name)`."""

    def fill(match: re.Match[str]) -> str:
        name, text_if_on = match.groups()
        if name not in values:
            return match[0]
        if text_if_on is not None:
            return text_if_on if is_on(name) else ""
        value = values[name]
        return str(value).lower() if isinstance(value, bool) else str(value)

    return PLACEHOLDER.sub(fill, text)


def refuse_unused(spec: Spec) -> None:
    """Refuses a spec with an own knob that neither its command nor its `env` uses."""
    texts = [*spec.env.values(), *spec.command.command]
    for name in spec.own_knobs.keys() - names_in(texts):
        raise InputError(
            f"{spec.name}: own_knobs.{name}: nothing takes it. "
            f"Write {{{name}}} in the trainer's command or in `env`."
        )


def fixed_env(spec: Spec) -> dict[str, str]:
    """The spec's variables that no layout changes, for a launch that has no layout."""
    return {name: value for name, value in spec.env.items() if not PLACEHOLDER.search(value)}
