"""The trainer seam."""

from collections.abc import Sequence
from typing import Literal, Protocol

from tuner.knobs.knob import Knob
from tuner.knobs.layout import Layout
from tuner.logs.readings import Reader
from tuner.records import Phase
from tuner.space.rules import Rule
from tuner.spec.job import Job, Request
from tuner.spec.schema import Spec
from tuner.trainers.launch import Launch

Purpose = Literal[Phase, "export"]
EXPORT_STEPS = 1000  # where the user has named no length


class Trainer(Protocol):
    """What the search needs of a trainer."""

    def knobs(self, spec: Spec) -> Sequence[Knob]:
        """The knobs that it can set. Any other stays at its default."""

    def why_not(self, knob: Knob) -> str:
        """The reason that it cannot set this knob."""

    def rules(self, spec: Spec) -> Sequence[Rule]:
        """Its rules beyond the common ones."""

    def engine(self, spec: Spec) -> str | None:
        """The name of its engine in the cost models, if the command chooses an unusual one."""

    def probe(self, request: Request) -> Launch:
        """Makes each rank print the line that `OwnLog` takes for a `DeviceReport`."""

    def launch(self, job: Job, layout: Layout, purpose: Purpose) -> Launch:
        """Every purpose trains the same way. A trial is only shorter, and leaves nothing behind."""

    def balances_routing(self, spec: Spec) -> bool:
        """Whether its trials send every expert the same number of tokens. No export does."""

    def reader(self, spec: Spec) -> Reader:
        """A new one for each rank's output."""
