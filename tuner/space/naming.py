"""A layout from the words that name it, as tune prints them or as `knob=value`."""

import re

from pydantic import ValidationError

from tuner.errors import InputError, suggest
from tuner.spec.schema import Baseline
from tuner.spec.validation import problem_with

_SYNONYMS = {"tp": "mp", "partitioned": "partition_activations"}
_WORD = re.compile(r"([a-z_-]+)(?:[=:]?(\d+)|[=:]([a-z]+)(?:/(\d+))?)?")


def parse_layout(text: str) -> Baseline:
    values = {}
    for word in re.split(r"[\s,]+", text.strip().lower()):
        if (match := _WORD.fullmatch(word)) is None:
            raise InputError(f'--layout: cannot read {word!r}. Write "mp4 pp8 recompute=full".')
        name, number, choice, span = match.groups()
        knob = _SYNONYMS.get(name, name).replace("-", "_")
        if knob not in Baseline.model_fields:
            raise InputError(f"--layout: {name} is no knob. {suggest(knob, Baseline.model_fields)}")
        if knob in values:
            raise InputError(f"--layout: {knob} comes twice. Keep one.")
        values[knob] = number or choice or "true"
        if span:
            values["recompute_layers"] = span
    try:
        return Baseline.model_validate(values)
    except ValidationError as error:
        detail = error.errors()[0]
        raise InputError(f"--layout: {detail['loc'][0]}: {problem_with(detail)}") from None
