"""The interface of an adapter, with the defaults for a user's command. See docs/architecture.md."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from tuner.adapters.bindings import Binding, Settings, read_values, write_layout
from tuner.adapters.context import LaunchContext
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
from tuner.knobs.layout import CORE, DP, GBS, Layout
from tuner.knobs.switches import TP_OVERLAP
from tuner.logs.readings import Reader
from tuner.records import Phase
from tuner.sandbox.hold import Hold
from tuner.space.rules import Rule
from tuner.space.shortening import short_counts
from tuner.spec.fields import Precision
from tuner.spec.job import Job, Request
from tuner.spec.models.model import Model
from tuner.spec.schema import Setting, Spec

Purpose = Literal[Phase, "export"]
MICRO_BATCHES = (1, 2, 4, 8, 16, 32, 64)
_SURVEY = Path(__file__).with_name("survey.py.txt")


@dataclass(frozen=True)
class Description:
    """What a command and its files say about the training. A spec's own keys override these."""

    model: Mapping[str, Any] | None = None  # by the keys of a spec's `model`; some may be missing
    gbs: int | None = None
    precision: Precision | None = None
    values: Mapping[str, Any] = field(default_factory=dict)  # of the knobs, as bindings read them
    has_baseline: bool = True  # False if `values` are only a part of the command's layout
    # The values that are worth trying on this installation. A switch that it lacks is left out.
    knobs: Mapping[Knob, Sequence[Value]] = field(default_factory=dict)
    deepspeed_json: str | None = None
    features: tuple[str, ...] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)
    run_samples: int | None = None  # that its whole run trains on
    fsdp_json: str | None = None
    resolved: Flags = field(default_factory=lambda: Flags(()))  # what `arguments` needs of a file
    config_digest: str | None = None
    notices: Sequence[str] = ()  # what was not understood
    unmodelled: Sequence[str] = ()  # as in `Command`
    settings: Mapping[str, Setting] = field(default_factory=dict)  # as in `Command`
    watched: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Question:
    """How to run a trainer so that it only answers. study/asking.py runs it."""

    instrument: str  # the probe's module that answers
    library: str  # that the user's Python must have
    flags: Flags  # the user's, under a trial's guards
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    packages: tuple[str, ...] = ()  # that switches need; the answer has those installed, by version


@dataclass(frozen=True)
class Rehearsing:
    """How one rank of a trainer runs alone, on a fake process group."""

    refusal: str | None = None  # why no layout of this job can
    refuses: Callable[[Layout], str | None] = lambda _: None  # why one layout cannot
    # Has a launch of so many steps fake its own group. None leaves that to the probe.
    faked: Callable[[Launch, int], Launch] | None = None
    is_trusted: bool = True  # its peaks have been compared with real ranks'
    every_rank_logs: bool = True
    replicas_differ: bool = False  # in their peaks under ZeRO 2, as DeepSpeed's do

    def why_not(self, layout: Layout) -> str | None:
        """The reason that this layout cannot be rehearsed although others can, if there is one."""
        if layout[TP_OVERLAP] is True:
            return "tp_overlap writes into its peers' memory, and a fake group has no peers"
        return self.refuses(layout)


@dataclass(frozen=True)
class Arguments:
    """The flags, variables and files that a trainer gives one launch."""

    flags: Flags
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    probe: Instruments = field(default_factory=dict)  # in a trial
    micro_batches: tuple[int, ...] = ()  # as in `Launch`
    edits: tuple[str, ...] = ()

    def with_deepspeed_json(self, context: LaunchContext, **sections: dict[str, Any]) -> Self:
        """A copy whose files include the command's DeepSpeed JSON, if any, set to the layout."""
        if (text := context.command.deepspeed_json) is None:
            return self
        config = deepspeed_json.with_layout(text, context.layout, context.is_trial, **sections)
        return replace(self, files={**self.files, deepspeed_json.FILE.name: config})


class Trainer(ABC):
    """All that tune knows of one trainer."""

    kind: ClassVar[str]
    can_shorten: ClassVar[bool] = False  # some of its jobs can run short steps
    bindings: Sequence[Binding] = ()  # a knob with no binding is not searched
    _last_start: tuple[Spec, Launch] | None = None

    @abstractmethod
    def reader(self, spec: Spec) -> Reader:
        """A new reader for one rank's output."""

    def recognises(self, line: CommandLine) -> bool:
        """Whether the command is one of this trainer's."""
        return False

    def still_recognises(self, line: CommandLine) -> bool:
        """False if asking, or the lack of an answer, has shown that it must be watched instead."""
        return True

    def describe(self, line: CommandLine, gpus: int) -> Description:
        """What the command trains, from its words, local files and the trainer's answer."""
        values = read_values(self.bindings, Settings(line.flags, line.ranks or gpus))
        return Description(gbs=values.get("gbs"), values=values)

    def arguments(self, context: LaunchContext) -> Arguments:
        """The user's flags with the layout in them. A trainer adds its guards in a trial."""
        return Arguments(write_layout(self.bindings, context.flags, context))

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

    @property
    def own_knobs(self) -> tuple[Knob, ...]:
        """The knobs that this trainer has beside the core ones."""
        return tuple(each.knob for each in self.bindings if each.knob not in CORE)

    def knobs(self, spec: Spec) -> Sequence[Knob]:
        """The knobs that this trainer can set. dp and gbs follow from the ranks and the spec."""
        return (DP, GBS, *(each.knob for each in self.bindings))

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
        """True if trials send every expert the same number of tokens. An export never does."""
        return False

    def shortens(self, job: Job, layout: Layout) -> bool:
        """True if its search trials can run short steps, by `context.short_counts`."""
        return self.can_shorten

    def survey(self, request: Request) -> Launch:
        """A launch in which each rank reports its device, in the user's Python if one is named."""
        start, script = self._start(request.spec), _SURVEY.read_text()
        # These options of the interpreter's would keep the probe from loading in a trial too.
        options = [word for word in start.command if word in ("-I", "-E")]
        return replace(
            start,
            command=(Python(), *options, "-c", script, request.device, File("store")),
            env=fixed_env(request.spec),
            prefix=start.prefix if start.python else (),
            probe={},
        )

    def launch(self, job: Job, layout: Layout, purpose: Purpose) -> Launch:
        """The launch that trains with this layout, as the user's launcher would have started it.

        Every purpose trains the same way. A trial is only shorter, and leaves nothing behind.
        """
        context = self._context(job, layout, purpose)
        start, arguments = self._start(job.spec), self.arguments(context)
        env = {"DS_ACCELERATOR": "cpu"} if job.device == "cpu" else {}  # it prefers any GPU it sees
        env |= {**context.env, **arguments.env, **(NO_TRACKERS if context.is_trial else {})}
        launch = replace(
            start,
            command=(*start.command, *arguments.flags.words),
            env={name: with_own_values(value, layout) for name, value in env.items()},
            files=arguments.files,
            probe=arguments.probe if context.is_trial else None,
            samples_memory=True,
            micro_batches=arguments.micro_batches,
            edits=arguments.edits,
            hold=start.hold if context.is_trial else None,
        )
        offloads = deepspeed_json.offloads(context.command.deepspeed_json or "{}")
        offloads |= context.flags.has("optimizer-cpu-offload", "cpu-optimizer")
        return as_launched(launch, job, len(start.command), offloads=offloads)

    def _context(self, job: Job, layout: Layout, purpose: Purpose) -> LaunchContext:
        """The context of a launch, whose steps are short wherever they may be."""
        is_short = purpose == "search" and job.spec.trial.shorten and self.shortens(job, layout)
        counts = short_counts(layout) if is_short else None
        return LaunchContext(job, layout, purpose != "export", counts)

    def _start(self, spec: Spec) -> Launch:
        """The user's program with no arguments. It is kept, as thousands of launches share it."""
        if (last := self._last_start) and last[0] is spec:
            return last[1]
        command = spec.command
        first, *head = split_command(command.command)[0]
        program: Word = Python() if is_python(first) else first
        outputs = tuple(outputs_in(command.command, spec.env))
        hold = Hold(command.may_write, tuple(self.caches(spec)), outputs)
        start = Launch(
            (program, *head),
            python=first if is_python(first) else None,
            prefix=command.prefix,
            directory=workdir_of(spec.container) if spec.container else command.directory,
            secrets=spec.secrets,
            container=spec.container,
            hold=hold if command.sandbox else None,
        )
        self._last_start = spec, start
        return start
