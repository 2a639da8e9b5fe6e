"""The trainer seam."""

from collections.abc import Sequence
from typing import Literal, Protocol

from tuner.logs.readings import Reader
from tuner.records import Phase
from tuner.space.layout import Layout
from tuner.space.rules import Rule
from tuner.spec.job import Job, Request
from tuner.spec.schema import Spec
from tuner.trainers.launch import Launch

Purpose = Literal[Phase, "export"]
EXPORT_STEPS = 1000  # where the user has named no length


class Trainer(Protocol):
    def rules(self, spec: Spec) -> Sequence[Rule]:
        """Beyond the common ones. They must refuse each knob that it would ignore."""

    def probe(self, request: Request) -> Launch:
        """Makes each rank print the line that `OwnLog` takes for a `DeviceReport`."""

    def launch(self, job: Job, layout: Layout, purpose: Purpose) -> Launch:
        """Every purpose trains the same way. A trial is only shorter, and leaves nothing behind."""

    def balances_routing(self, spec: Spec) -> bool:
        """Whether its trials send every expert the same number of tokens. No export does."""

    def reader(self, spec: Spec) -> Reader:
        """A new one for each rank's output."""
