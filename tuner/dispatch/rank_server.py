"""The parent of a node's ranks. It imports the trainer once, so that each trial forks warm."""

import gc
import importlib
import os
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from tuner.dispatch.descendants import adopt_orphans, kill_descendants, reap
from tuner.dispatch.keeper import owner_channel
from tuner.dispatch.messages import Exited, Finished, NodeTask, Output
from tuner.dispatch.rank_process import become_rank, can_fork

_WATCH_S = 0.02
_CHUNK_BYTES = 2**20


class _Log:
    """A file, not a pipe, so that a rank never waits for its reader."""

    def __init__(self, rank: int, folder: Path) -> None:
        self.rank = rank
        self.descriptor = os.open(folder / f"{rank}.log", os.O_RDWR | os.O_CREAT | os.O_APPEND)
        self._sent = 0

    def news(self) -> Iterator[Output]:
        if data := os.pread(self.descriptor, _CHUNK_BYTES, self._sent):
            self._sent += len(data)
            yield Output(self.rank, data)

    def last_news(self) -> Iterator[Output]:
        """What is left; of a flood, only the end."""
        skipped = os.fstat(self.descriptor).st_size - self._sent - _CHUNK_BYTES
        if skipped > 0:
            self._sent += skipped
            yield Output(self.rank, f"\n[{skipped} bytes left out]\n".encode())
        yield from self.news()
        os.close(self.descriptor)


def _serve(channel: Connection, scratch: str) -> None:
    adopt_orphans()
    while True:
        task = channel.recv()
        if isinstance(task, NodeTask):  # not a Stop that came after its task had ended
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                _run(task, channel, Path(folder))
            channel.send(Finished())


def _run(task: NodeTask, channel: Connection, folder: Path) -> None:
    for name, content in task.launch.files.items():
        (folder / name).write_text(content, encoding="utf-8")
    warm = _preload(task.launch.preload) and can_fork()
    first_rank = task.node_rank * task.ranks_per_node
    logs = [_Log(first_rank + local, folder) for local in range(task.ranks_per_node)]
    sys.stdout.flush()
    running = {}
    for local_rank, log in enumerate(logs):
        pid = os.fork()
        if pid == 0:
            channel.close()
            become_rank(task, local_rank, folder, log.descriptor, warm)
        running[pid] = log.rank

    while running and not channel.poll(_WATCH_S):
        for pid, status in reap().items():
            if pid in running:
                channel.send(Exited(running.pop(pid), status))
        for log in logs:
            for output in log.news():
                channel.send(output)
    kill_descendants()
    for log in logs:
        for output in log.last_news():
            channel.send(output)


def _preload(module: str | None) -> bool:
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
