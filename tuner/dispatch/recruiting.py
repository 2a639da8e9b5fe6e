"""From a cluster to a gang whose nodes are sound, empty and alike."""

import time
from collections.abc import Callable, Set

from tuner.dispatch.cluster import RESOURCE, Cluster, live_devices
from tuner.dispatch.gang import Gang, NodeError
from tuner.dispatch.health import Health
from tuner.dispatch.placement import gangs_that_fit, ranks_per_node
from tuner.dispatch.survey import Survey, survey
from tuner.errors import InputError
from tuner.records import Outcome
from tuner.spec.job import Request
from tuner.trainers.base import Trainer

_GLANCE_S = 2.0  # long enough for Ray to place a group on devices that are free
_FAILED_CHECKS = 3


class Recruiter:
    def __init__(
        self, request: Request, cluster: Cluster, trainer: Trainer, notify: Callable[[str], None]
    ) -> None:
        self._request, self._cluster, self._trainer = request, cluster, trainer
        self._each, self._notify = ranks_per_node(request, cluster), notify
        self.health = Health(notify)
        self.first: Survey | None = None  # what every later gang must match
        self._surveyed: set[str] = set()

    def new_gang(self) -> Gang:
        return Gang(self._request, self._cluster, self._each)

    def room(self, *, with_doubted: bool = False) -> int:
        """The gangs that the cluster could hold now, if nobody else used it."""
        avoided = self._avoided(with_doubted)
        devices = live_devices(self._request.device)
        counts = [count for node, count in devices.items() if node not in avoided]
        return gangs_that_fit(counts, self._each, self._request.gpus // self._each)

    def should_move(self, gang: Gang) -> bool:
        return any(node.id in self.health.doubted for node in gang.nodes) and self.room() > 0

    def recruit(self, gang: Gang, *, is_needed: bool) -> bool:
        """Places it. A gang that `is_needed` waits for devices, and takes doubted nodes too."""
        while not gang.interrupted.is_set():
            is_sound = self._place(gang, _GLANCE_S, with_doubted=False)
            if not (is_sound or is_needed):
                return False
            try:
                if not is_sound:
                    self._wait_for_any(gang)
                self._check(gang)
                if not (is_sound and self.should_move(gang)):
                    return True
            except NodeError as error:
                self.note(error)
            gang.release()
        return False

    def note(self, error: NodeError) -> None:
        if error.may_pass and self.health.failures(error.node) + 1 < _FAILED_CHECKS:
            self._notify(f"Trying again: {error}")
            self.health.note_trial((), Outcome.INFRA, error.node)
        else:
            self.health.bar(error.node, str(error))

    def _avoided(self, with_doubted: bool) -> Set[str]:
        return self.health.barred.keys() | (() if with_doubted else self.health.doubted)

    def _place(self, gang: Gang, patience_s: float, *, with_doubted: bool) -> bool:
        deadline = time.monotonic() + patience_s

        def is_possible() -> bool:
            return time.monotonic() < deadline and self.room(with_doubted=with_doubted) > 0

        return is_possible() and gang.place(self._avoided(with_doubted), is_possible)

    def _wait_for_any(self, gang: Gang) -> None:
        request = self._request
        unit, patience_s = RESOURCE[request.device], request.spec.trial.startup_timeout
        if self.room(with_doubted=True) and not self.health.doubted:
            self._notify(f"Waiting for {request.gpus} {unit}s to come free")
        if self._place(gang, patience_s, with_doubted=True):
            return
        wanted = f"a trial needs {request.gpus // self._each} nodes with {self._each} {unit}s each"
        if self.room(with_doubted=True):
            raise InputError(
                f"{wanted}, and they did not come free. Free or add devices, "
                "or raise trial.startup_timeout to wait on."
            )
        reasons = [f"  {why}." for why in self.health.barred.values()]
        raise InputError("\n".join([f"{wanted}, and too few are left.", *reasons]))

    def _check(self, gang: Gang) -> None:
        gang.check_installations()
        if trouble := gang.trouble():
            raise trouble
        if all(node.id in self._surveyed for node in gang.nodes):
            return
        found = survey(gang, self._trainer, self._request)
        self.first = self.first or found
        ours, theirs = self.first.hardware, found.hardware
        if (theirs.name, theirs.software) != (ours.name, ours.software):
            software = ", ".join(map(" ".join, theirs.software.items()))
            problem = f"has {theirs.name} with {software}, unlike the nodes that ran before it"
            raise NodeError(gang.nodes[0], problem)
        self._surveyed.update(node.id for node in gang.nodes)
        self.health.note_rates(found.tflops)
