"""The rank server: the process that forks a node's ranks and reports their output and exits.

It outlives a trial and imports the trainer once, so later ranks start "warm", with no import. Its
owner sends it tasks over a channel; a task is this node's share of one run's ranks.
"""

import gc
import importlib
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path

from tuner.command.outputs import with_outputs_in
from tuner.command.secrets import secret_values
from tuner.dispatch.node.container import start_step
from tuner.dispatch.node.descendants import adopt_orphans, kill_descendants, old_lock, reap
from tuner.dispatch.node.gpus import MemoryWatch
from tuner.dispatch.node.keeper import owner_channel
from tuner.dispatch.node.messages import (
    Exited,
    Finished,
    Held,
    NodeTask,
    OldLock,
    Output,
    Sampled,
    TraceSteps,
)
from tuner.dispatch.node.rank_log import CHUNK_BYTES, RankLog, Redactor
from tuner.dispatch.node.rank_process import become_rank, can_fork
from tuner.probe.profile import ASKED
from tuner.sandbox import hold

_MOST_WRITTEN = 200
_WATCH_S = 0.02
_SAMPLE_S = 0.2


def _serve(channel: Connection, scratch: str) -> None:
    """Runs the tasks that arrive on the channel, one at a time, until it closes."""
    adopt_orphans()
    while True:
        task = channel.recv()
        if isinstance(task, NodeTask):  # not a Stop that came after its task had ended
            folder = Path(tempfile.mkdtemp(dir=scratch))
            (_run_held if task.launch.hold else _run)(task, channel, folder)
            channel.send(Finished())
            hold.remove(folder)
            hold.remove(hold.layers_of(folder))


def _run_held(task: NodeTask, channel: Connection, folder: Path) -> None:
    """Runs the task from a child that enters the sandbox, so that the node's ranks share one."""
    launch = task.launch
    assert launch.hold is not None
    if not (kind := hold.LANDLOCK if launch.container else hold.kind_here()):
        for local_rank in range(len(task.solos or [launch])):
            rank = task.first_rank + local_rank
            channel.send(Output(rank, f"{hold.NO_SANDBOX}\n".encode()))
            channel.send(Exited(rank, 1))
        return
    if kind != hold.OVERLAY:
        solos = task.solos and tuple(with_outputs_in(folder, each) for each in task.solos)
        task = replace(task, launch=with_outputs_in(folder, launch), solos=solos)
    if (child := os.fork()) == 0:
        status, tree = 1, None
        try:
            adopt_orphans()
            os.environ.update(task.launch.env)
            if not launch.container:  # its ranks start elsewhere, and hold themselves
                words = (task.solos or [launch])[0].spelled(folder, "")
                directory = launch.directory or task.working_folder
                tree = hold.enter(kind, launch.hold, folder, directory, words)
            _run(task, channel, folder)
            files = filter(Path.is_file, tree.written() if tree else ())
            written = (str(path) for path in files if "__pycache__" not in path.parts)
            channel.send(Held(kind, tuple(islice(written, _MOST_WRITTEN))))
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    if os.waitpid(child, 0)[1]:
        sys.exit(1)


def _run(task: NodeTask, channel: Connection, folder: Path) -> None:
    """Forks the task's ranks and reports on them until all have ended or are to stop.

    `folder` is an empty one for the launch's files and the logs.
    """
    env = {**os.environ, **task.secrets}
    task.launch.write_files(folder, env)
    warm = _preload(task.launch.preload) and can_fork()
    redactor = Redactor(secret_values(env, task.launch.needed_secrets))
    logs = [RankLog(task.first_rank + n, folder, redactor) for n in range(task.ranks_per_node)]
    sys.stdout.flush()
    running = {}
    if task.launch.container:
        running[start_step(task, folder, logs[0].descriptor)] = task.first_rank
    count = task.ranks_per_node if task.solos is None else len(task.solos)
    for local_rank, log in enumerate([] if running else logs[:count]):
        own, own_folder = task, folder
        if task.solos:
            own, own_folder = replace(task, launch=task.solos[local_rank]), folder / str(local_rank)
            own_folder.mkdir()
            own.launch.write_files(own_folder, env)
        pid = os.fork()
        if pid == 0:
            channel.close()
            # Libraries read their variables as they load, so one with more of them starts cold.
            more = dict(own.launch.env.items() - task.launch.env.items())
            os.environ.update(more)
            become_rank(own, local_rank, own_folder, log, warm and not more)
        running[pid] = log.rank

    if lock := old_lock(task.launch.directory):
        channel.send(OldLock(task.first_rank, str(lock)))
    watch = MemoryWatch() if task.launch.samples_memory else None
    peak_mib = sampled_at = 0.0
    is_stopped = False
    while running and not (is_stopped := _is_told_to_stop(channel, logs)):
        if watch and time.monotonic() > sampled_at + _SAMPLE_S:
            sampled_at, used_mib = time.monotonic(), watch.used_mib(running)
            if used_mib > peak_mib:
                channel.send(Sampled(peak_mib := used_mib))
        for pid, status in reap().items():
            if pid in running:
                channel.send(Exited(running.pop(pid), status))
        for log in logs:
            _send(channel, log, log.read_chunk())
    kill_descendants()
    for log in logs:
        _send(channel, log, None)
        while log.backlog > 0:
            # Once the driver has said stop, only the end of the log matters.
            limit = {"most_bytes": CHUNK_BYTES} if is_stopped or channel.poll(0) else {}
            _send(channel, log, log.read_chunk(is_last=True, **limit))
        log.close()


def _is_told_to_stop(channel: Connection, logs: Sequence[RankLog]) -> bool:
    """Waits briefly for a message. Any but `TraceSteps` counts as `Stop`, as does a closed line."""
    if not channel.poll(0 if _is_flooded(logs) else _WATCH_S):
        return False
    with suppress(EOFError, ConnectionError):
        if channel.recv() == TraceSteps():
            for log in logs:
                Path(f"{log.channel}{ASKED}").touch()
            return False
    return True


def _send(channel: Connection, log: RankLog, output: Output | None) -> None:
    """Sends a rank's new reports and then its output, so that no line overtakes a report."""
    for message in filter(None, [*log.read_reports(), output]):
        channel.send(message)


def _is_flooded(logs: Sequence[RankLog]) -> bool:
    """Returns True if some rank has more than one chunk of output that is not yet read."""
    return any(log.backlog > CHUNK_BYTES for log in logs)


def _preload(module: str | None) -> bool:
    """Imports the trainer's module, if there is one. Returns whether it is loaded."""
    if module is not None and module not in sys.modules:
        try:
            importlib.import_module(module)
        except Exception:
            return False  # the ranks start cold, meet the same error and put it in their logs
        gc.freeze()  # or each rank's first collection would copy the whole heap
    return module is not None


if __name__ == "__main__":
    try:
        _serve(owner_channel(), sys.argv[1])
    except (EOFError, BrokenPipeError):
        pass
    finally:
        kill_descendants()
