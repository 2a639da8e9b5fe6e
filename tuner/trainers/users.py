"""What every trainer of a user's own has in common. See docs/adding-a-trainer.md."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from tuner.logs.readings import Reader
from tuner.space.layout import Layout
from tuner.space.rules import Rule
from tuner.spec.fields import Precision
from tuner.spec.job import Job, Request
from tuner.spec.schema import Baseline, Command, Spec
from tuner.trainers import deepspeed_json, placeholders
from tuner.trainers.base import EXPORT_STEPS, Purpose
from tuner.trainers.command import CommandLine, is_python, split_command
from tuner.trainers.flags import Flags
from tuner.trainers.launch import File, Launch, Python, Word
from tuner.trainers.launchers import as_launched
from tuner.trainers.own_knobs import fixed_env, with_own_values, words_with_own_values
from tuner.trainers.warmup import warmup_steps

_PROBE = Path(__file__).with_name("probe.py.txt")
_SKIPPED_STEPS = 20  # that fp16 may spend on finding its loss scale
_NO_TRACKERS = {
    "WANDB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
MICRO_BATCHES = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Description:
    """What a command and its files say. A spec's own keys go over these."""

    model: Mapping[str, Any] | None = None  # by the keys of a spec's `model`; some may be missing
    gbs: int | None = None
    precision: Precision | None = None
    present: Baseline | None = None
    knobs: Mapping[str, Any] = field(default_factory=dict)
    deepspeed_json: str | None = None
    features: tuple[str, ...] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Arguments:
    flags: Flags
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    """All that one launch depends on."""

    job: Job
    layout: Layout
    is_trial: bool

    @property
    def command(self) -> Command:
        return command_of(self.job.spec)

    @property
    def flags(self) -> Flags:
        """With their placeholders filled in, and in a trial with `trial_args`."""
        words = [*map(str, flags_of(self.job.spec).words), *self.command.trial_args * self.is_trial]
        filled = list(placeholders.filled_words(words, self._values))
        return Flags(tuple(words_with_own_values(filled, self.layout)))

    @property
    def env(self) -> dict[str, str]:
        env = self.job.spec.env
        return {name: placeholders.filled(text, self._values) for name, text in env.items()}

    @property
    def _values(self) -> dict[str, object]:
        steps = self.steps if self.is_trial else EXPORT_STEPS
        return placeholders.values_of(self.layout, self.job.gpus, steps)

    @property
    def steps(self) -> int:
        """For a trial. The tuner ends it sooner if it can."""
        limits, may_skip = self.job.spec.trial, self.job.precision == "fp16"
        return warmup_steps(self.job.spec) + limits.most_steps + may_skip * _SKIPPED_STEPS

    def keeps(self, *knobs: str) -> bool:
        """Whether these are as the user has them, so that the user's flags for them can stay."""
        present = self.command.present
        return present is not None and is_as_present(self.layout, present, knobs)


class UsersTrainer(ABC):
    kind: ClassVar[str]

    @abstractmethod
    def recognises(self, line: CommandLine) -> bool: ...

    @abstractmethod
    def describe(self, line: CommandLine, gpus: int) -> Description: ...

    @abstractmethod
    def rules(self, spec: Spec) -> Sequence[Rule]: ...

    @abstractmethod
    def arguments(self, run: Run) -> Arguments:
        """The user's flags, with those of the knobs replaced."""

    @abstractmethod
    def reader(self, spec: Spec) -> Reader: ...

    def guarded(self, flags: Flags, program: str) -> Flags:
        """For a trial of a template that it recognises: with nothing of the user's to write to.

        That program may only resemble the trainer, so it gets no flag that it might not know.
        """
        return flags

    def balances_routing(self, spec: Spec) -> bool:
        return False

    def probe(self, request: Request) -> Launch:
        command, script = command_of(request.spec), _PROBE.read_text()
        python = command.command[0] if is_python(command.command[0]) else None
        return Launch(
            (Python(), "-c", script, request.device, File("store")),
            fixed_env(request.spec),
            python=python,
            prefix=command.prefix if python else (),
            directory=command.directory,
            secrets=request.spec.secrets,
        )

    def launch(self, job: Job, layout: Layout, purpose: Purpose) -> Launch:
        run = Run(job, layout, is_trial=purpose != "export")
        arguments, (first, *head) = self.arguments(run), split_command(run.command.command)[0]
        program: Word = Python() if is_python(first) else first
        env = {"DS_ACCELERATOR": "cpu"} if job.device == "cpu" else {}  # it prefers any GPU it sees
        env |= {**run.env, **arguments.env, **(_NO_TRACKERS if run.is_trial else {})}
        launch = Launch(
            command=(program, *head, *arguments.flags.words),
            env={name: with_own_values(value, layout) for name, value in env.items()},
            files=arguments.files,
            python=first if is_python(first) else None,
            prefix=run.command.prefix,
            directory=run.command.directory,
            secrets=job.spec.secrets,
            samples_memory=True,
        )
        offloads = deepspeed_json.offloads(run.command.deepspeed_json or "{}")
        offloads |= run.flags.has("optimizer-cpu-offload", "cpu-optimizer")
        return as_launched(launch, job, 1 + len(head), offloads=offloads)


def command_of(spec: Spec) -> Command:
    assert spec.trainer is not None, "only a spec with a command is given to such a trainer"
    return spec.trainer


def flags_of(spec: Spec) -> Flags:
    return split_command(command_of(spec).command)[1]


def is_as_present(layout: Layout, present: Baseline, knobs: Sequence[str]) -> bool:
    return all(getattr(layout, knob) == getattr(present, knob) for knob in knobs)
