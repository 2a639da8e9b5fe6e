"""Real ranks over gloo, forked from the product's rank server so that each run starts warm."""

import os
import socket
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from tuner.command.launch import File, Launch, Python
from tuner.dispatch.node.keeper import SupervisedProcess
from tuner.dispatch.node.messages import Exited, Finished, NodeTask, Output, Reported, Stop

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


class Ranks:
    def __init__(self, **changes):
        env = {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
        self.server = SupervisedProcess(
            "tuner.dispatch.node.rank_server", os.environ | env | changes
        )

    def run(self, count, launch, timeout_s=120):
        channel = self.server.channel
        channel.send(NodeTask(launch, 0, count, count, "127.0.0.1", free_port(), str(ROOT)))
        statuses, logs, reports = {}, defaultdict(str), defaultdict(list)
        while True:
            if not channel.poll(timeout_s):
                channel.send(Stop())
            match channel.recv():
                case Output(rank, data):
                    logs[rank] += data.decode(errors="replace")
                case Reported(rank, report):
                    reports[rank].append(report)
                case Exited(rank, status):
                    statuses[rank] = status
                    if status:
                        channel.send(Stop())
                case Finished():
                    return Ended(statuses, logs, reports)

    def run_trainer(self, count, module, arguments):
        """`module` takes the built-in trainer's flags."""
        command = (Python(), "-m", module, *arguments, "--local-store", File("store"))
        ended = self.run(count, Launch(command, files={"store": ""}, preload="trials.preload"))
        assert ended.statuses == dict.fromkeys(range(count), 0), ended.text
        return ended

    def close(self):
        self.server.close()


def flags(**settings):
    words = []
    for name, value in settings.items():
        flag = f"--{name.replace('_', '-')}"
        if value is not False:
            words += [flag] if value is True else [flag, str(value)]
    return words
