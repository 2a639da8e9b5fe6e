"""The parent of a node's ranks. It imports the trainer once, so that each trial forks warm."""

import gc
import importlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from tuner.dispatch.descendants import adopt_orphans, kill_descendants, reap
from tuner.dispatch.keeper import owner_channel
from tuner.dispatch.memory_watch import MemoryWatch
from tuner.dispatch.messages import Exited, Finished, NodeTask, Output, Sampled
from tuner.dispatch.rank_process import become_rank, can_fork
from tuner.trainers.secrets import secret_values

_WATCH_S = 0.02
_SAMPLE_S = 0.2
_CHUNK_BYTES = 2**20


class _Log:
    """A file, not a pipe, so that a rank never waits for its reader."""

    def __init__(self, rank: int, folder: Path, secrets: Sequence[str]) -> None:
        self.rank = rank
        self.descriptor = os.open(folder / f"{rank}.log", os.O_RDWR | os.O_CREAT | os.O_APPEND)
        self._secrets = [os.fsencode(secret) for secret in secrets]
        self._sent = 0

    def news(self, *, is_last: bool = False) -> Iterator[Output]:
        data = os.pread(self.descriptor, _CHUNK_BYTES, self._sent)
        # Whole lines, so that no secret is cut in two and missed.
        whole = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if not is_last and (whole or len(data) < _CHUNK_BYTES):
            data = data[:whole]
        self._sent += len(data)
        for secret in self._secrets:
            data = data.replace(secret, b"***")
        if data:
            yield Output(self.rank, data)

    def last_news(self) -> Iterator[Output]:
        """What is left; of a flood, only the end."""
        skipped = os.fstat(self.descriptor).st_size - self._sent - _CHUNK_BYTES
        if skipped > 0:
            self._sent += skipped
            yield Output(self.rank, f"\n[{skipped} bytes left out]\n".encode())
        yield from self.news(is_last=True)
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
    secrets = secret_values({**os.environ, **task.secrets}, task.launch.secrets)
    logs = [_Log(first_rank + local, folder, secrets) for local in range(task.ranks_per_node)]
    sys.stdout.flush()
    running = {}
    for local_rank, log in enumerate(logs):
        pid = os.fork()
        if pid == 0:
            channel.close()
            become_rank(task, local_rank, folder, log.descriptor, warm)
        running[pid] = log.rank

    watch = MemoryWatch() if task.launch.samples_memory else None
    peak_mib = sampled_at = 0.0
    while running and not channel.poll(_WATCH_S):
        if watch and time.monotonic() > sampled_at + _SAMPLE_S:
            sampled_at, used_mib = time.monotonic(), watch.used_mib(running)
            if used_mib > peak_mib:
                channel.send(Sampled(peak_mib := used_mib))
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
