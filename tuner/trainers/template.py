"""Any command at all, with placeholders where the knobs go."""

import re
from collections.abc import Iterable, Iterator, Sequence

from tuner.errors import InputError, suggest
from tuner.logs.formats import AnyLog
from tuner.logs.pattern import PatternLog
from tuner.logs.readings import Reader
from tuner.space.layout import KNOBS, Layout
from tuner.space.rules import Rule, switched_off
from tuner.spec.placeholders import PLACEHOLDER, words_of
from tuner.spec.schema import Spec
from tuner.trainers import deepspeed_json
from tuner.trainers.base import EXPORT_STEPS
from tuner.trainers.command import CommandLine
from tuner.trainers.flags import Flags
from tuner.trainers.launch import File, Word
from tuner.trainers.users import (
    MICRO_BATCHES,
    Arguments,
    Description,
    Run,
    UsersTrainer,
    command_of,
)

_FILES = {"deepspeed_config": deepspeed_json.FILE.name, "scratch": "scratch"}
_NAMES = (*KNOBS, "tp", "gpus", "micro_batches", "steps", *_FILES)
_SETS = {"tp": ("mp",), "deepspeed_config": ("mbs", "zero"), "micro_batches": ("mbs",)}


class Template(UsersTrainer):
    kind = "template"

    def recognises(self, line: CommandLine) -> bool:
        return bool(_names_in([*line.command, *line.env.values()]).keys() & set(_NAMES))

    def describe(self, line: CommandLine, gpus: int) -> Description:
        names = _names_in([*line.command, *line.env.values()])
        knobs: dict[str, object] = {"mbs": list(MICRO_BATCHES), "interleave": [1, 2, 4]}
        knobs |= {"recompute_layers": [1], "sequence_parallel": [False, True]}
        if names.get("recompute"):  # a switch has only two positions
            knobs["recompute"] = ["none", "full"]
        return Description(
            knobs=knobs, deepspeed_json="{}" if "deepspeed_config" in names else None
        )

    def rules(self, spec: Spec) -> Sequence[Rule]:
        command = command_of(spec)
        names = _names_in([*command.command, *spec.env.values()])
        for name in _names_in(command.trial_args) | names:
            if name not in (known := (*_NAMES, *spec.own_knobs)):
                raise InputError(f"trainer: {{{name}}} is no placeholder. {suggest(name, known)}")
        honoured = {"dp", "gbs", *(knob for name in names for knob in _SETS.get(name, (name,)))}
        return [
            switched_off(knob, f"the command has no {{{{{knob}}}}} to set it by")
            for knob in KNOBS
            if knob not in honoured
        ]

    def arguments(self, run: Run) -> Arguments:
        words = [*run.flags.words, *(run.command.trial_args if run.is_trial else ())]
        filled = Flags(tuple(word for each in words for word in _filled(str(each), run)))
        env = {name: _text(value, run) for name, value in run.job.spec.env.items()}
        if (text := run.command.deepspeed_json) is None:
            return Arguments(filled, env)
        config = deepspeed_json.with_layout(text, run.layout, run.is_trial)
        return Arguments(filled, env, {deepspeed_json.FILE.name: config})

    def reader(self, spec: Spec) -> Reader:
        pattern = command_of(spec).step_time
        return PatternLog(pattern) if pattern else AnyLog()


def _names_in(words: Iterable[str]) -> dict[str, bool]:
    """Each with whether it is a switch."""
    matches = (match for word in words for match in PLACEHOLDER.finditer(word))
    return {match[1]: match[2] is not None for match in matches}


def _filled(word: str, run: Run) -> Iterator[Word]:
    for name, file in _FILES.items():
        before, found, after = word.partition(f"{{{name}}}")
        if found:
            yield File(file, _text(before, run), _text(after, run))
            return
    yield from words_of(_text(word, run), word)


def _text(word: str, run: Run) -> str:
    x = run.layout.effective()
    values = x.values() | {"tp": x.mp, "gpus": run.job.gpus, "micro_batches": x.micro_batches}
    values["steps"] = run.steps if run.is_trial else EXPORT_STEPS

    def fill(match: re.Match[str]) -> str:
        name, text = match.groups()
        if name in dict(x.own):  # filled in later, as for any trainer
            return match[0]
        if name not in values:
            raise InputError(f"trainer: {{{name}}} is a path, and can stand only in an argument.")
        if text is None:
            return str(values[name]).lower()
        return text if values[name] != getattr(Layout(), name, 1) else ""

    return PLACEHOLDER.sub(fill, word)
