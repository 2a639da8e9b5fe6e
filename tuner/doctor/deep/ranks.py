"""Running ranks on this machine as a study does, but without Ray.

The rank server is the process that forks the ranks. A launch is what each of them runs.
"""

import socket
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tuner.command.launch import Launch
from tuner.dispatch.node.keeper import RANK_SERVER, SupervisedProcess
from tuner.dispatch.node.messages import Exited, Finished, NodeTask, Output, Stop
from tuner.logs.errors.failures import Classifier
from tuner.logs.errors.patterns import UNEXPLAINED
from tuner.logs.lines import Lines
from tuner.records import Outcome

Logs = Mapping[int, Sequence[str]]  # each rank's lines
_STOPPING_S = 60.0


class RunError(Exception):
    """A run failed. Its outcome is the one that a trial would get."""

    def __init__(self, outcome: Outcome, cause: str, fix: str | None = None) -> None:
        super().__init__(f"{outcome}: {cause}")
        self.outcome, self.fix = outcome, fix


@dataclass(frozen=True)
class _Ending:
    """Why a run ended: a failed rank, a timeout, or neither."""

    failed: Exited | None
    is_overdue: bool


class LocalRanks:
    """Runs launches one at a time, through one rank server that keeps the trainer imported.

    `env` is the server's whole environment. `timeout_s` limits each whole run, from its start-up to
    its last step.
    """

    def __init__(self, env: Mapping[str, str], timeout_s: float) -> None:
        self._env, self._run_timeout_s = env, timeout_s
        self._server: SupervisedProcess | None = None

    def run(
        self, launch: Launch, count: int, until: Callable[[Logs], bool] = lambda _: False
    ) -> Logs:
        """Runs `count` ranks until none is left, and returns their logs or raises `RunError`.

        All ranks are stopped when one fails, the run has taken `timeout_s`, or `until` returns True
        for the logs so far, which is no failure.
        """
        server = self._server = self._server or SupervisedProcess(RANK_SERVER, self._env)
        logs: dict[int, list[str]] = {rank: [] for rank in range(count)}
        try:
            task = NodeTask(launch, 0, count, count, "127.0.0.1", _free_port(), "/")
            server.channel.send(task)
            ending = self._follow(server, logs, until)
        except (EOFError, OSError):
            cause = f"the rank server ended or hung. {server.last_words()}".strip()
            self.close()
            raise RunError(Outcome.INFRA, cause) from None
        if ending.is_overdue:
            raise RunError(Outcome.HANG_TIMEOUT, f"the run took over {self._run_timeout_s:g} s")
        if ending.failed:
            raise _root_cause(logs, ending.failed)
        return logs

    def close(self) -> None:
        """Ends the rank server. The next run starts a new one."""
        if self._server:
            self._server.close()
        self._server = None

    def _follow(
        self, server: SupervisedProcess, logs: dict[int, list[str]], until: Callable[[Logs], bool]
    ) -> _Ending:
        """Reads the ranks' output into `logs` until the server reports that they are gone.

        It stops the ranks as `run` describes, and raises `TimeoutError` if they then do not end.
        """
        lines = defaultdict[int, Lines](Lines)
        deadline, ending = time.monotonic() + self._run_timeout_s, None
        while True:
            is_overdue, failed = time.monotonic() > deadline, None
            if is_overdue and ending:
                raise TimeoutError
            match server.channel.recv() if server.channel.poll(0.2) else None:
                case Output(rank, data):
                    logs[rank] += lines[rank].feed(data)
                case Exited() as exited if exited.status:
                    failed = exited
                case Finished():
                    for rank, rest in lines.items():
                        logs[rank] += rest.finish()
                    return ending or _Ending(None, is_overdue=False)
            if ending is None and (failed or is_overdue or until(logs)):
                server.channel.send(Stop())
                deadline, ending = time.monotonic() + _STOPPING_S, _Ending(failed, is_overdue)


def _root_cause(logs: Logs, failed: Exited) -> RunError:
    """Builds the error for a failed run from its logs, or else from the exit status."""
    classifier = Classifier()
    for rank, lines in logs.items():
        for line in lines:
            classifier.feed(rank, line)
    cause = classifier.reason(failed.rank, f"rank {failed.rank} ended with status {failed.status}")
    pattern = found.pattern if (found := classifier.root_cause) else UNEXPLAINED
    return RunError(pattern.outcome, cause, pattern.fix)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
