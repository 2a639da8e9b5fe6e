"""Real ranks over gloo, forked from the product's rank server so that each run starts warm."""

import os
import socket
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from tuner.command.launch import File, Launch, Python
from tuner.dispatch.gang import LocalGang
from tuner.dispatch.trial.recorder import Recorder
from tuner.spec.schema import TrialLimits

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Ended:
    statuses: dict[int, int]
    logs: dict[int, str]
    reports: dict[int, list]

    @property
    def text(self):
        return "\n".join(f"--- rank {rank}\n{log}" for rank, log in sorted(self.logs.items()))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Logs(defaultdict):
    def write(self, rank, data):
        self[rank] += data.decode(errors="replace")


class Ranks:
    def __init__(self, **changes):
        env = {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
        self.gang, self._env = LocalGang(), os.environ | env | changes

    def run(self, count, launch, timeout_s=120):
        """Only a held launch keeps its own variables, as others would start the server anew."""
        env = self._env | (launch.env if launch.hold else {})
        launch = replace(launch, env=env, defaults={}, directory=launch.directory or str(ROOT))
        limits, logs = TrialLimits(startup_timeout=timeout_s, step_timeout=timeout_s), Logs(str)
        self.gang.ranks_per_node = count
        (run := Recorder(self.gang, limits, logs=logs)).run(launch)
        return Ended(run.statuses, logs, run.reports)

    def run_trainer(self, count, module, arguments):
        """`module` takes the built-in trainer's flags."""
        command = (Python(), "-m", module, *arguments, "--local-store", File("store"))
        ended = self.run(count, Launch(command, files={"store": ""}, preload="trials.preload"))
        assert ended.statuses == dict.fromkeys(range(count), 0), ended.text
        return ended

    def close(self):
        self.gang.release()


def flags(**settings):
    words = []
    for name, value in settings.items():
        flag = f"--{name.replace('_', '-')}"
        if value is not False:
            words += [flag] if value is True else [flag, str(value)]
    return words
