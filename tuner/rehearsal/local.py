"""This machine's devices, for asking and for rehearsals outside a study. No Ray is started."""

import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tuner.adapters.registry import trainer_of
from tuner.command.launch import Launch
from tuner.command.shell import without_job_step
from tuner.dispatch.node.keeper import RANK_SERVER, SupervisedProcess
from tuner.dispatch.node.messages import (
    Exited,
    Finished,
    Lost,
    NodeMessage,
    NodeTask,
    Output,
    Reported,
    Stop,
)
from tuner.errors import InputError
from tuner.logs.errors.failures import Classifier
from tuner.logs.own import OwnLog
from tuner.logs.readings import DeviceReport
from tuner.logs.reports import Report
from tuner.rehearsal.launches import shared_part
from tuner.spec.job import Request

_POLL_S = 0.2
_STOPPING_S = 10.0


class LocalDevices:
    """Runs launches through a rank server, as a gang's node does. `gpus` is empty on CPU."""

    def __init__(self, gpus: Sequence[str]) -> None:
        self._env = without_job_step(os.environ) | {"PYTHONUNBUFFERED": "1"}
        self._env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        self._server: SupervisedProcess | None = None
        self._server_env: Mapping[str, str] = {}
        self.interrupted = threading.Event()
        self.is_running = False

    def start(self, launch: Launch, solos: Sequence[Launch]) -> list[NodeMessage]:
        """Starts each of `solos` on a device of its own. `launch` is what they share."""
        env = {**launch.defaults, **self._env, **launch.env}
        if self._server is None or env != self._server_env:
            self.close()
            self._server_env = env
            self._server = SupervisedProcess(RANK_SERVER, env)
        count, folder = len(solos), str(Path.cwd())
        task = NodeTask(launch, 0, count, count, "127.0.0.1", 0, folder, solos=tuple(solos))
        self._server.channel.send(task)
        self.is_running = True
        return []

    def poll(self) -> list[NodeMessage]:
        """Waits briefly, and returns the next message if there is one."""
        assert self._server is not None
        try:
            if not self._server.channel.poll(_POLL_S):
                return []
            message: NodeMessage = self._server.channel.recv()
        except (EOFError, OSError):
            message = Lost(f"the rank server ended. {self._server.last_words()}".strip())
            self.close()
        self.is_running &= not isinstance(message, Finished)
        return [message]

    def stop(self) -> Iterator[NodeMessage]:
        """Ends what still runs, and yields its last messages."""
        if self._server and self.is_running:
            self._server.channel.send(Stop())
        deadline = time.monotonic() + _STOPPING_S
        while self.is_running and time.monotonic() < deadline:
            yield from self.poll()
        if self.is_running:
            self.close()

    def close(self) -> None:
        """Ends the rank server and all that it started."""
        if self._server:
            self._server.close()
        self._server, self.is_running = None, False

    def run(self, launch: Launch, limit_s: float) -> tuple[int | None, list[str], list[Report]]:
        """Runs one launch. Returns its exit status (None if it ran late), lines and reports."""
        messages, deadline = self.start(shared_part([launch]), [launch]), time.monotonic() + limit_s
        while self.is_running and time.monotonic() < deadline:
            messages += self.poll()
        messages += self.stop()
        output = b"".join(each.data for each in messages if isinstance(each, Output))
        lines = output.decode(errors="replace").splitlines()
        reports = [each.report for each in messages if isinstance(each, Reported)]
        if lost := [each.reason for each in messages if isinstance(each, Lost)]:
            return 1, lines + lost, reports
        status = next((each.status for each in messages if isinstance(each, Exited)), None)
        return status, lines, reports

    def survey(self, request: Request) -> DeviceReport:
        """Runs the trainer's survey on the first device. Raises `InputError` if it cannot start."""
        launch, classifier = trainer_of(request.spec).survey(request), Classifier()
        status, lines, _ = self.run(launch, request.spec.trial.startup_timeout)
        for line in lines:
            classifier.feed(0, line)
            for reading in OwnLog().read(line):
                if isinstance(reading, DeviceReport) and status == 0:
                    return reading
        cause = classifier.reason(0, "it described no device")
        if "No module named" in cause and request.spec.trainer is None:
            cause += "\nInstall the `train` extra of parallelism-tuner."
        raise InputError(f"--rehearse: the trainer cannot start here: {cause}")
