"""The interface between the search and a trainer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from tuner.command.launch import Launch
from tuner.knobs.knob import Knob
from tuner.knobs.layout import Layout
from tuner.logs.readings import Reader
from tuner.records import Phase
from tuner.space.rules import Rule
from tuner.spec.job import Job, Request
from tuner.spec.schema import Spec

Purpose = Literal[Phase, "export"]
EXPORT_STEPS = 1000  # an exported script's steps, if the user has given no number


@dataclass(frozen=True)
class Rehearsing:
    """How one rank of a trainer runs alone, on a fake process group."""

    refusal: str | None = None  # why no layout of this job can
    refuses: Callable[[Layout], str | None] = lambda _: None  # why one layout cannot
    # Has a launch of so many steps fake its own group. None leaves that to the probe.
    faked: Callable[[Launch, int], Launch] | None = None
    is_trusted: bool = True  # its peaks have been compared with real ranks'
    every_rank_logs: bool = True


class Trainer(Protocol):
    """What the search needs of a trainer."""

    def knobs(self, spec: Spec) -> Sequence[Knob]:
        """The knobs that this trainer can set. Any other stays at its default."""

    def why_not(self, knob: Knob) -> str:
        """The reason that this trainer cannot set the knob, as a rule's format string."""

    def rules(self, spec: Spec) -> Sequence[Rule]:
        """This trainer's rules, beyond the common ones."""

    def resuming(self, spec: Spec) -> Mapping[Knob, str]:
        """The knobs whose change keeps the user's checkpoint from loading, each with the reason."""

    def engine(self, spec: Spec) -> str | None:
        """The engine's name in the cost models, if the command chooses an unusual one."""

    def rehearsing(self, spec: Spec) -> Rehearsing:
        """Whether and how this job's layouts can be rehearsed."""

    def survey(self, request: Request) -> Launch:
        """A launch in which each rank prints the line that `OwnLog` reads as a `DeviceReport`."""

    def launch(self, job: Job, layout: Layout, purpose: Purpose) -> Launch:
        """The launch that trains with this layout, for a trial or for an exported script.

        Every purpose trains the same way. A trial is only shorter, and leaves nothing behind.
        """

    def balances_routing(self, spec: Spec) -> bool:
        """True if trials send every expert the same number of tokens. An export never does."""

    def reader(self, spec: Spec) -> Reader:
        """A new log reader for one rank's output."""
