"""The context of one launch of a user's command, and the warm-up steps that a command needs."""

import re
from dataclasses import dataclass
from functools import cached_property

from tuner.adapters import placeholders
from tuner.command.flags import Flags
from tuner.command.line import split_command
from tuner.knobs.knob import Knob
from tuner.knobs.layout import CORE, CORE_BY_NAME, Layout
from tuner.knobs.switches import COMPILE, SWITCHES_BY_NAME
from tuner.spec.job import Job
from tuner.spec.schema import Command, Spec

EXPORT_STEPS = 1000  # an exported script's steps, if the user has given no number
_SKIPPED_STEPS = 20  # the steps that fp16 may skip while it finds its loss scale
COMPILES = "compiles"  # a trainer's feature: its config file turns torch.compile on
_OFF = r"(?![ =](?:false|no|none|off|0)\b)"
_COMPILE = re.compile(
    rf"(?<![\w-])--(?:\w+\.)?(?:torch[_-])?compile(?:\.enable|[_-]backend|[_-]mode)?(?![\w.-]){_OFF}"
    rf"|ACCELERATE_DYNAMO_BACKEND(?==){_OFF}",
    re.I,
)
_GRAPHS = re.compile(rf"--(?:enable.|external.)?cuda.graphs?(?:.impl)?(?![\w-]){_OFF}", re.I)
_EAGER_STEPS = re.compile(r"--cuda.graph.warmup.steps[ =](\d{1,3})\b")
_COMPILE_STEPS = 5  # the first step compiles, and the next few recompile for new shapes
_USUAL_EAGER_STEPS = 3  # Megatron's default before it captures its graphs


@dataclass(frozen=True)
class LaunchContext:
    """All that one launch depends on: the job, the layout, and whether it is a trial."""

    job: Job
    layout: Layout
    is_trial: bool
    # The micro-batches of a shortened trial's steps, as (few, many).
    short_counts: tuple[int, int] | None = None

    @property
    def command(self) -> Command:
        """The user's command: the spec's `trainer` section."""
        return self.job.spec.command

    @cached_property
    def flags(self) -> Flags:
        """The user's flags, and in a trial `trial_args`, with their placeholders filled in."""
        own = map(str, flags_of(self.job.spec).words)
        return self.filled(*own, *self.command.trial_args * self.is_trial)

    def filled(self, *words: str) -> Flags:
        """The words as flags, with their placeholders filled in."""
        if not any("{" in word for word in words):
            return Flags(words)
        return Flags(tuple(placeholders.filled_words(words, self._values, self.layout)))

    @cached_property
    def env(self) -> dict[str, str]:
        """The spec's variables, with tune's placeholders filled in but not yet the own knobs'."""
        env = self.job.spec.env
        return {name: placeholders.filled(text, self._values) for name, text in env.items()}

    @cached_property
    def _values(self) -> dict[str, object]:
        steps = self.steps if self.is_trial else EXPORT_STEPS
        return placeholders.values_of(self.layout, self.job.gpus, steps)

    @cached_property
    def steps(self) -> int:
        """The most steps that a trial runs. The tuner ends it sooner if it can."""
        limits, skipped = self.job.spec.trial, (self.job.precision == "fp16") * _SKIPPED_STEPS
        # Short steps come in pairs, and whole ones may be followed by a trace.
        timed = limits.most_steps * (2 if self.short_counts or not limits.max_steps else 1)
        # Every layout is told the same number, as a schedule may follow from it.
        compiling = _COMPILE_STEPS * any(getattr(self.job.spec.knobs, COMPILE.name, None) or ())
        return max(warmup_steps(self.job.spec, self.layout), compiling) + timed + skipped

    @cached_property
    def is_baseline(self) -> bool:
        """True if this is the command's own layout, at its own batch and on as many ranks."""
        layout, spec, command = self.layout, self.job.spec, self.command
        if command.present is None or command.sizes.get("gbs") != layout.gbs:
            return False
        values = command.present.as_dict() | {"dp": layout.dp, "gbs": layout.gbs}
        present, own = Layout.of(values), {k: v for k, v in layout.own if k not in spec.own_knobs}
        for name in values.keys() - CORE_BY_NAME.keys():
            switch = SWITCHES_BY_NAME.get(name)
            is_idle = switch and not (hasattr(spec.knobs, name) and switch.has_effect(layout))
            if not is_idle and own.pop(name, False) != values[name]:
                return False
        has_as_many = layout.dp * layout.mp * layout.pp * layout.cp == command.sizes["ranks"]
        return has_as_many and not own and present.effective() == layout.with_own(()).effective()

    def keeps(self, *knobs: Knob) -> bool:
        """True if the layout has the user's values for these knobs, so their flags can stay."""
        return is_as_present(self.layout, self.job.spec, *knobs)

    def switches(self, knob: Knob) -> bool:
        """True if the layout gives a searched switch another value than the command does."""
        own = self.command.switches.get(knob.name, knob.default)
        return self.searches(knob) and self.layout[knob] != own

    def searches(self, knob: Knob) -> bool:
        """True unless the knob is a trainer's own that the study began without."""
        return knob in CORE or hasattr(self.job.spec.knobs, knob.name)


def flags_of(spec: Spec) -> Flags:
    """The arguments of the spec's command, with placeholders still unfilled."""
    return split_command(spec.command.command)[1]


def is_as_present(layout: Layout, spec: Spec, *knobs: Knob) -> bool:
    """Whether the layout gives these knobs the values that the user's command does."""
    present = spec.command.present
    return present is not None and all(layout[k] == getattr(present, k.name, None) for k in knobs)


def captures_graphs(spec: Spec) -> bool:
    """True if the user's command captures CUDA graphs."""
    return bool(_GRAPHS.search(_settings_text(spec)))


def _settings_text(spec: Spec) -> str:
    """The command's words, its resolved settings and its variables, as one text to search."""
    variables = (f"{name}={value}" for name, value in spec.env.items())
    return " ".join([*spec.command.command, *spec.command.resolved, *variables])


def warmup_steps(spec: Spec, layout: Layout) -> int:
    """The number of applied steps that are never timed, with compilation and graph capture.

    A trial may find that more steps were warm-up.
    """
    text, found = _settings_text(spec), [spec.trial.warmup_steps]
    if layout[COMPILE] is True or COMPILES in spec.command.features or _COMPILE.search(text):
        found.append(_COMPILE_STEPS)
    if (eager := _EAGER_STEPS.search(text)) or _GRAPHS.search(text):
        found.append((int(eager[1]) if eager else _USUAL_EAGER_STEPS) + 1)  # and the capture
    return max(found)
