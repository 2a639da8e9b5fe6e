"""Bindings tie knobs to a trainer's settings. Each both reads and writes, so the two agree."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from pydantic import ValidationError

from tuner.adapters.context import LaunchContext
from tuner.command.flags import Flags
from tuner.command.line import CommandLine
from tuner.errors import InputError
from tuner.knobs.knob import Knob, Value
from tuner.knobs.layout import Layout
from tuner.spec.knob_sections import NamedLayout
from tuner.spec.validation import problem_with

Changes = Mapping[str, Any]  # settings by name, as `Flags.setting` takes them


@dataclass(frozen=True)
class Settings:
    """What a user's command says."""

    flags: Flags  # after those that its config file amounts to
    ranks: int
    features: tuple[str, ...] = ()  # what the trainer's checkout has or lacks
    deepspeed_json: str | None = None


@dataclass(frozen=True)
class Binding:
    """One knob as a trainer's settings: a flag, unless `read` and `write` say otherwise."""

    knob: Knob
    flag: str = ""  # with neither this nor `write`, the knob is written along with another
    _: KW_ONLY
    read: Callable[[Any], Value | None] | None = None  # from what `read_values` is given
    write: Callable[[Flags, LaunchContext], Changes] | None = None
    on: Changes | None = None  # the settings that turn it on, if the flag alone does not
    dependents: tuple[str, ...] = ()  # flags that the trainer refuses while the knob is off
    # The layouts in which it is idle, and the user's flags for it do no harm.
    stays: Callable[[Layout], bool] = lambda _: False
    # A switch is written only where it differs from the command's, unless others write its flags.
    shares_flags: bool = False

    def value_in(self, settings: Any) -> Value | None:
        """The knob's value in a command; None if the command gives none."""
        if self.read or not self.flag:
            return self.read(settings) if self.read else None
        flags: Flags = settings.flags
        if isinstance(self.knob.default, str):
            return flags.value(self.flag) or None
        return flags.has(self.flag) if self.knob.is_switch else flags.count(self.flag)

    def changes(self, flags: Flags, context: LaunchContext) -> Changes:
        """The settings that give these flags the layout's value.

        The baseline keeps the user's flags word for word, as does a knob that is not searched.
        """
        knob = self.knob
        if context.is_baseline or not context.searches(knob) or self.stays(context.layout):
            return {}
        if knob.level == "switch" and not (self.shares_flags or context.switches(knob)):
            return {}
        if self.write or not self.flag:
            return self.write(flags, context) if self.write else {}
        value = context.layout.effective()[knob]
        if value == knob.default:
            return in_place_of(self.dependents, {self.flag: value})
        return self.on or {self.flag: value}


def in_place_of(patterns: Iterable[str], changes: Changes) -> Changes:
    """The changes, with the removal of every other flag that matches one of the patterns."""
    return {**{name: None for name in patterns if name not in changes}, **changes}


def release_of(line: CommandLine, package: str) -> tuple[int, ...]:
    """The version of a package in the trainer's Python, as numbers; none if it is not known."""
    version = line.answer.get("packages", {}).get(package) or ""
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def read_values(bindings: Iterable[Binding], settings: object) -> dict[str, Any]:
    """The values that a command gives the bound knobs, by name."""
    values = {each.knob.name: each.value_in(settings) for each in bindings}
    return {name: value for name, value in values.items() if value is not None}


def checked_layout(values: Mapping[str, Any]) -> Layout:
    """The layout of the core knobs' values read from a command. A bad value is an input error."""
    try:
        return Layout.of(NamedLayout.model_validate(values).as_dict())
    except ValidationError as error:
        detail = error.errors()[0]
        raise InputError(f"the command's {detail['loc'][0]}: {problem_with(detail)}") from None


def write_layout(bindings: Iterable[Binding], flags: Flags, context: LaunchContext) -> Flags:
    """The flags with the context's layout in them."""
    for binding in bindings:
        if changes := binding.changes(flags, context):
            flags = flags.setting(changes.items())
    return flags
