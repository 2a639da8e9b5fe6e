"""Any command at all, with placeholders where the knobs go."""

from collections.abc import Sequence
from pathlib import Path

from tuner.adapters.base import MICRO_BATCHES, Arguments, Description, Trainer
from tuner.adapters.context import LaunchContext
from tuner.adapters.placeholders import NAMES, has_placeholder, names_in
from tuner.command import deepspeed_json
from tuner.command.hiding import json_without_secrets
from tuner.command.launch import File
from tuner.command.line import CommandLine
from tuner.command.outputs import is_input_name, is_output_name, settings_in
from tuner.command.secrets import words_in_name
from tuner.errors import InputError, suggest
from tuner.knobs import layout as core
from tuner.knobs.knob import Knob, Value
from tuner.logs.formats.known import AnyLog
from tuner.logs.pattern import PatternLog
from tuner.logs.readings import Reader
from tuner.spec.schema import Launcher, Spec

# The knobs that a placeholder sets, where it is not named after one.
_KNOBS_OF = {"deepspeed_config": (core.MBS, core.ZERO), "micro_batches": (core.MBS,)}
_LABEL_WORDS = {"name", "description", "tag", "tags", "project", "wandb", "mlflow", "comet"}
_UNTRACKED = File("untracked_ds_config.json")
_UNVERIFIED = (
    "tune verifies a template's global batch only if the script steps a torch optimizer. "
    "Otherwise its batch is not verified"
)
_NO_ACCUMULATION = (
    "The command has {mbs}, and no {micro_batches}, {gbs} or {deepspeed_config}. So other "
    "micro-batches change the global batch, unless the script accumulates by itself"
)


class Template(Trainer):
    """The trainer for a command with placeholders. `known` trainers lend it their guards."""

    kind = "template"

    def __init__(self, known: Sequence[Trainer]) -> None:
        self._known = known

    def recognises(self, line: CommandLine) -> bool:
        """True if the command has placeholders.

        A known trainer keeps a command whose placeholders only name the run or its outputs.
        """
        texts = [*line.command, *line.env.values()]
        if not any(map(has_placeholder, texts)):
            return False
        if not (line.is_readable and any(each.recognises(line) for each in self._known)):
            return True
        settings = [*line.env.items(), *settings_in(line.command)]
        labels = [str(value) for name, value in settings if _is_label(name)]
        # `{recompute?--flag}` may follow any flag, and is not its value.
        is_switched = any(map(names_in(line.command).get, NAMES))
        return is_switched or sum(map(has_placeholder, labels)) < sum(map(has_placeholder, texts))

    def describe(self, line: CommandLine, gpus: int) -> Description:
        names = names_in([*line.command, *line.env.values()])
        knobs: dict[Knob, Sequence[Value]] = {core.MBS: MICRO_BATCHES, core.INTERLEAVE: (1, 2, 4)}
        knobs |= {core.RECOMPUTE_LAYERS: (1,), core.SEQUENCE_PARALLEL: (False, True)}
        if names.get("recompute"):  # a switch has only two positions
            knobs[core.RECOMPUTE] = ("none", "full")
        config = "{}" if "deepspeed_config" in names else None
        notices = [_UNVERIFIED]
        if "mbs" in names and not (config or names.keys() & {"micro_batches", "gbs"}):
            notices.append(_NO_ACCUMULATION)
        return Description(knobs=knobs, deepspeed_json=config, notices=notices)

    def knobs(self, spec: Spec) -> Sequence[Knob]:
        command = spec.command
        names = names_in([*command.command, *spec.env.values()])
        for name in names_in(command.trial_args) | names:
            if name not in (known := (*NAMES, *spec.own_knobs)):
                raise InputError(f"trainer: {{{name}}} is no placeholder. {suggest(name, known)}")
        named = (knob for knob in core.CORE if names.keys() & {knob.name, *knob.synonyms})
        return (core.DP, core.GBS, *named, *(k for name in names for k in _KNOBS_OF.get(name, ())))

    def why_not(self, knob: Knob) -> str:
        return f"the command has no {{{{{knob.name}}}}} to set it by"

    def arguments(self, context: LaunchContext) -> Arguments:
        found = self._for_a_trial(context) if context.is_trial else Arguments(context.flags)
        return found.with_deepspeed_json(context)

    def reader(self, spec: Spec) -> Reader:
        pattern = spec.command.step_time
        return PatternLog(pattern) if pattern else AnyLog()

    def _for_a_trial(self, context: LaunchContext) -> Arguments:
        """The user's flags under the guards of each known trainer that the command resembles."""
        flags, directory = context.flags, Path(context.command.directory)
        line = CommandLine({}, (), context.command.command, Launcher(), None, directory)
        known = [each for each in self._known if each.recognises(line)]
        for trainer in known:
            flags = trainer.guarded(flags, line)
        for name in ("deepspeed_config", "deepspeed") if known else ():
            if config := deepspeed_json.without_trackers(directory / (flags.value(name) or "")):
                changed = flags.changing([(name, _UNTRACKED)])
                return Arguments(changed, files={_UNTRACKED.name: json_without_secrets(config)})
        return Arguments(flags)


def _is_label(name: str) -> bool:
    """True if a setting with this name only names the run or its outputs."""
    words = set(words_in_name(name))
    is_named_so = is_output_name(name) or not words.isdisjoint(_LABEL_WORDS)
    return is_named_so and not is_input_name(name) and words.isdisjoint({"model", "schedule"})
