"""Parses a layout from its name, as tune prints it or as `knob=value` words."""

import re

from pydantic import ValidationError

from tuner.errors import InputError, suggest
from tuner.knobs.layout import CORE, SYNONYMS
from tuner.space.rules import Problem
from tuner.spec.knob_sections import NamedLayout, layout_model
from tuner.spec.validation import problem_with

_NAMES = SYNONYMS | {knob.label: knob.name for knob in CORE if knob.label}
_WORD = re.compile(r"(?i)([a-z][\w-]*?)(?:(\d+)|[=:](.+))?")


def parse_layout(text: str, problem: Problem) -> NamedLayout:
    """Reads words such as `mp4 pp8 recompute=full/2 partitioned`."""
    known, values = [knob.name for knob in problem.knobs], dict[str, str]()
    for word in re.split(r"[\s,]+", text.strip()):
        if (match := _WORD.fullmatch(word)) is None:
            raise InputError(f'--layout: cannot read {word!r}. Write "mp4 pp8 recompute=full".')
        name = match[1].lower()
        is_whole = word.lower().replace("-", "_") in known  # as fp8, whose digit is no value
        name, knob = (word.lower(),) * 2 if is_whole else (name, _NAMES.get(name, name))
        knob = knob.replace("-", "_")
        if knob not in known:
            raise InputError(f"--layout: {name} is no knob. {suggest(knob, known)}")
        if knob in values:
            raise InputError(f"--layout: {knob} comes twice. Keep one.")
        values[knob] = "true" if is_whole else match[2] or match[3] or "true"
        if knob == "recompute" and "/" in word:
            values[knob], _, values["recompute_layers"] = values[knob].partition("/")
    own = {name: values.pop(name) for name in problem.spec.own_knobs if name in values}
    try:
        named = layout_model((*CORE, *problem.trainers_knobs)).model_validate(values | {"own": own})
    except ValidationError as error:
        detail = error.errors()[0]
        raise InputError(f"--layout: {detail['loc'][0]}: {problem_with(detail)}") from None
    parsed: NamedLayout = NamedLayout.model_validate(named.model_dump(exclude_unset=True))
    return parsed
