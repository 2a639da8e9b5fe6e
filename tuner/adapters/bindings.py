"""Bindings tie knobs to a trainer's settings. Each both reads and writes, so the two agree."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from pydantic import ValidationError

from tuner.adapters.context import LaunchContext
from tuner.command.flags import Flags
from tuner.errors import InputError
from tuner.knobs.knob import Knob
from tuner.knobs.layout import Layout
from tuner.spec.knob_sections import NamedLayout
from tuner.spec.validation import problem_with


@dataclass(frozen=True)
class Settings:
    """What a user's command says: its flags, over its config file."""

    flags: Flags
    ranks: int
    config: Mapping[str, Any] = field(default_factory=dict)  # keyed by flag name, with _ for -
    features: tuple[str, ...] = ()  # what the trainer's checkout has or lacks
    deepspeed_json: str | None = None

    def text(self, name: str, default: object = "") -> str:
        """The flag's value, or else the file's, or else `default`."""
        return self.flags.value(name) or str(self.config.get(name, default))

    def count(self, *names: str) -> int | None:
        """The whole number under any of these names, or None if there is none."""
        stated = (f"--{name}={self.config[name]}" for name in names if name in self.config)
        return Flags((*stated, *self.flags.words)).count(*names)


@dataclass(frozen=True)
class _OneFlag:
    """A binding of one knob to one flag."""

    knob: Knob
    flag: str
    _: KW_ONLY
    when: Callable[[LaunchContext], bool] = lambda _: True  # if False, the flag is not written
    dependents: tuple[str, ...] = ()  # flags that the trainer refuses while the knob is off

    @property
    def knobs(self) -> tuple[Knob, ...]:
        """The bound knob, in a tuple as `Custom` has its knobs."""
        return (self.knob,)

    def write(self, flags: Flags, context: LaunchContext) -> Flags:
        """The flags with the layout's value, and without the dependents if the knob is off."""
        value = context.layout.effective()[self.knob]
        flags = flags.without(*self.dependents) if value == self.knob.default else flags
        return self._with(flags, value) if self.when(context) else flags

    def _with(self, flags: Flags, value: Any) -> Flags:
        return flags.setting([(self.flag, str(value))])


@dataclass(frozen=True, kw_only=True)
class Option(_OneFlag):
    """A flag with a value, as in `--micro-batch-size 4`."""

    aliases: tuple[str, ...] = ()  # other flags that are read, but never written

    def read(self, settings: Settings) -> Mapping[str, Any]:
        """The knob's value in the command, by name; empty if the command gives none."""
        is_word = isinstance(self.knob.default, str)
        value = settings.text(self.flag) if is_word else settings.count(self.flag, *self.aliases)
        return {} if value in (None, "") else {self.knob.name: value}


@dataclass(frozen=True, kw_only=True)
class Switch(_OneFlag):
    """A flag without a value, as in `--sequence-parallel`."""

    off: str | None = None  # the flag that turns it off, where a file or a default may turn it on
    is_on_unasked: bool = False  # the trainer's own default

    def read(self, settings: Settings) -> Mapping[str, Any]:
        """Whether the command turns the knob on, by the knob's name."""
        in_file = settings.config.get(self.flag.replace("-", "_"), self.is_on_unasked)
        is_on = settings.flags.has(self.flag) or in_file
        return {self.knob.name: is_on and not (self.off and settings.flags.has(self.off))}

    def _with(self, flags: Flags, value: Any) -> Flags:
        return flags.setting([(self.flag, value), *([(self.off, not value)] if self.off else [])])


@dataclass(frozen=True)
class Custom:
    """A binding by two functions, for knobs with several flags or flags that depend on others."""

    knobs: tuple[Knob, ...]
    read: Callable[[Settings], Mapping[str, Any]]
    write: Callable[[Flags, LaunchContext], Flags]


def switch_binding(
    knob: Knob,
    read: Callable[[Settings], Any],
    write: Callable[[Flags, Any, LaunchContext], Flags],
    stays: Callable[[Layout], bool] = lambda _: False,
) -> Custom:
    """Binds a switch, which is written only where it differs from the command's.

    Where the layout `stays`, the switch is idle and the user's flags for it do no harm.
    """

    def write_change(flags: Flags, context: LaunchContext) -> Flags:
        is_changed = context.switches(knob) and not stays(context.layout)
        return write(flags, context.layout[knob], context) if is_changed else flags

    return Custom((knob,), lambda settings: {knob.name: read(settings)}, write_change)


Binding = Option | Switch | Custom


def read_values(bindings: Iterable[Binding], settings: Settings) -> dict[str, Any]:
    """The values that a command gives the bound knobs, by name."""
    return {name: value for each in bindings for name, value in each.read(settings).items()}


def checked_layout(values: Mapping[str, Any]) -> Layout:
    """The layout of the core knobs' values read from a command. A bad value is an input error."""
    try:
        return Layout.of(NamedLayout.model_validate(values).as_dict())
    except ValidationError as error:
        detail = error.errors()[0]
        raise InputError(f"the command's {detail['loc'][0]}: {problem_with(detail)}") from None


def write_layout(bindings: Iterable[Binding], flags: Flags, context: LaunchContext) -> Flags:
    """The flags with the context's layout in them. A knob that is not searched stays as it is.

    The baseline keeps the user's flags, word for word.
    """
    for binding in () if context.is_baseline else bindings:
        if all(map(context.searches, binding.knobs)):
            flags = binding.write(flags, context)
    return flags
