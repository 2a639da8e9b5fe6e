"""The base class of trainers that run the user's own command. See docs/architecture.md."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from tuner.adapters.asking import Question
from tuner.adapters.base import Purpose, Rehearsing
from tuner.adapters.bindings import Binding
from tuner.adapters.context import LaunchContext, command_of
from tuner.adapters.placeholders import fixed_env, with_own_values
from tuner.command import deepspeed_json
from tuner.command.flags import Flags
from tuner.command.launch import File, Instruments, Launch, Python, Word
from tuner.command.launchers.ranks import as_launched
from tuner.command.launchers.srun import workdir_of
from tuner.command.line import CommandLine, is_python, split_command
from tuner.command.outputs import outputs_in
from tuner.command.shell import NO_TRACKERS
from tuner.knobs.knob import Knob, Value
from tuner.knobs.layout import DP, GBS, Layout
from tuner.logs.readings import Reader
from tuner.sandbox.hold import Hold
from tuner.space.rules import Rule
from tuner.space.shortening import short_counts
from tuner.spec.fields import Precision
from tuner.spec.job import Job, Request
from tuner.spec.models.model import Model
from tuner.spec.schema import Spec

_SURVEY = Path(__file__).with_name("survey.py.txt")
MICRO_BATCHES = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Description:
    """What a command and its files say about the training. A spec's own keys override these."""

    model: Mapping[str, Any] | None = None  # by the keys of a spec's `model`; some may be missing
    gbs: int | None = None
    precision: Precision | None = None
    present: Mapping[str, Any] | None = None  # the command's own layout, as its bindings read it
    knobs: Mapping[str, Any] = field(default_factory=dict)
    deepspeed_json: str | None = None
    features: tuple[str, ...] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)
    run_samples: int | None = None  # that its whole run trains on
    fsdp_json: str | None = None
    resolved: Flags = field(default_factory=lambda: Flags(()))  # what `arguments` needs of a file
    config_digest: str | None = None
    # The switches that the command has, and the values that are worth trying on this installation.
    switches: Mapping[str, Value] = field(default_factory=dict)
    offered: Mapping[Knob, Sequence[Value]] = field(default_factory=dict)
    notices: Sequence[str] = ()  # what was not understood, or is not modelled


@dataclass(frozen=True)
class Arguments:
    """The flags, variables and files that a trainer gives one launch."""

    flags: Flags
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    probe: Instruments = field(default_factory=dict)  # in a trial
    micro_batches: tuple[int, ...] = ()  # as in `Launch`

    def with_deepspeed_json(self, context: LaunchContext, **sections: dict[str, Any]) -> Self:
        """A copy whose files include the command's DeepSpeed JSON, if any, set to the layout."""
        if (text := context.command.deepspeed_json) is None:
            return self
        config = deepspeed_json.with_layout(text, context.layout, context.is_trial, **sections)
        return replace(self, files={**self.files, deepspeed_json.FILE.name: config})


class UsersTrainer(ABC):
    """A trainer that tune launches through the user's own command."""

    kind: ClassVar[str]
    can_shorten: ClassVar[bool] = True  # False if `shortens` never holds
    bindings: Sequence[Binding] = ()  # a knob with no binding is not searched
    switches: Sequence[Knob] = ()  # but for these, which `arguments` writes in a way of its own
    _last_hold: tuple[Spec, Hold | None] | None = None

    @abstractmethod
    def recognises(self, line: CommandLine) -> bool:
        """Whether the command is one of this trainer's."""

    @abstractmethod
    def describe(self, line: CommandLine, gpus: int) -> Description:
        """What the command trains, from its words, local files and the trainer's answer."""

    @abstractmethod
    def arguments(self, context: LaunchContext) -> Arguments:
        """The user's flags with the layout in them, and in a trial with its guards."""

    @abstractmethod
    def reader(self, spec: Spec) -> Reader:
        """A new reader for one rank's output."""

    def question(self, line: CommandLine) -> Question | None:
        """How to ask the trainer about this command; None if it cannot be asked."""
        return None

    def sketch(self, model: Model) -> Sequence[str] | None:
        """A command of this trainer's for the model, to plan by; None if it has no usual one."""
        return None

    def judges(self, spec: Spec) -> bool:
        """True if the trainer's own checks can judge candidates with no device."""
        return False

    def resuming(self, spec: Spec) -> Mapping[Knob, str]:
        """The knobs whose change keeps the user's checkpoint from loading, each with the reason."""
        return {}

    def rehearsing(self, spec: Spec) -> Rehearsing:
        """Whether and how this job's layouts can be rehearsed."""
        return Rehearsing(f"tune cannot rehearse a job of the kind {self.kind}")

    def needs_probe(self, spec: Spec) -> bool:
        """True if the probe times or shortens trials. The survey shows whether it loads."""
        return False

    def knobs(self, spec: Spec) -> Sequence[Knob]:
        """The knobs that this trainer can set. dp and gbs follow from the ranks and the spec."""
        return (DP, GBS, *(knob for binding in self.bindings for knob in binding.knobs))

    def why_not(self, knob: Knob) -> str:
        """The reason that this trainer cannot set the knob, as a rule's format string."""
        return f"{self.kind} has no setting for {knob.name}"

    def rules(self, spec: Spec) -> Sequence[Rule]:
        """This trainer's rules, beyond the common ones."""
        return ()

    def guarded(self, flags: Flags, line: CommandLine) -> Flags:
        """The flags without checkpoints and trackers, for a template that resembles this trainer.

        The template's program may be another one, so it gets no flag that it might not know.
        """
        return flags

    def caches(self, spec: Spec) -> Sequence[str]:
        """The folders of this trainer's own caches, which trials really write."""
        return ()

    def engine(self, spec: Spec) -> str | None:
        """The engine's name in the cost models, if the command chooses an unusual one."""
        return None

    def balances_routing(self, spec: Spec) -> bool:
        """True if trials send every expert the same number of tokens."""
        return False

    def shortens(self, job: Job, layout: Layout) -> bool:
        """True if its search trials can run short steps, by `context.short_counts`."""
        return False

    def survey(self, request: Request) -> Launch:
        """A launch in which each rank reports its device, in the user's Python if one is named."""
        command, script = command_of(request.spec), _SURVEY.read_text()
        python = command.command[0] if is_python(command.command[0]) else None
        # These options of the interpreter's would keep the probe from loading in a trial too.
        options = [word for word in split_command(command.command)[0] if word in ("-I", "-E")]
        return Launch(
            (Python(), *options, "-c", script, request.device, File("store")),
            fixed_env(request.spec),
            python=python,
            prefix=command.prefix if python else (),
            directory=_directory_of(request.spec),
            secrets=request.spec.secrets,
            probe={},
            container=request.spec.container,
            hold=self._hold(request.spec),
        )

    def launch(self, job: Job, layout: Layout, purpose: Purpose) -> Launch:
        """The user's command with the layout in it, as their launcher would have started it."""
        is_short = purpose == "search" and job.spec.trial.shorten and self.shortens(job, layout)
        counts = short_counts(layout) if is_short else None
        context = LaunchContext(job, layout, purpose != "export", counts)
        arguments = self.arguments(context)
        first, *head = split_command(context.command.command)[0]
        program: Word = Python() if is_python(first) else first
        env = {"DS_ACCELERATOR": "cpu"} if job.device == "cpu" else {}  # it prefers any GPU it sees
        env |= {**context.env, **arguments.env, **(NO_TRACKERS if context.is_trial else {})}
        launch = Launch(
            command=(program, *head, *arguments.flags.words),
            env={name: with_own_values(value, layout) for name, value in env.items()},
            files=arguments.files,
            python=first if is_python(first) else None,
            prefix=context.command.prefix,
            directory=_directory_of(job.spec),
            probe=arguments.probe if context.is_trial else None,
            container=job.spec.container,
            secrets=job.spec.secrets,
            samples_memory=True,
            micro_batches=arguments.micro_batches,
            hold=self._hold(job.spec) if context.is_trial else None,
        )
        offloads = deepspeed_json.offloads(context.command.deepspeed_json or "{}")
        offloads |= context.flags.has("optimizer-cpu-offload", "cpu-optimizer")
        return as_launched(launch, job, 1 + len(head), offloads=offloads)

    def _hold(self, spec: Spec) -> Hold | None:
        """The spec's hold. The last is kept, as thousands of launches may share one spec."""
        last = self._last_hold
        if last is None or last[0] is not spec:
            command = command_of(spec)
            outputs = tuple(outputs_in(command.command, spec.env))
            hold = Hold(command.may_write, tuple(self.caches(spec)), outputs)
            last = self._last_hold = spec, hold if command.sandbox else None
        return last[1]


def _directory_of(spec: Spec) -> str | None:
    """The folder in which ranks start. A container has its own."""
    return workdir_of(spec.container) if spec.container else command_of(spec).directory
