"""Starting one rank: fork, then run the module in place if it is preloaded, or else exec."""

import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from tuner.dispatch.messages import NodeTask
from tuner.trainers.launch import Python


def can_fork() -> bool:
    """A process that has initialised CUDA passes a broken copy of it to its children."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return False
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if descriptor.readlink().name == "nvidia-uvm":  # opened by cuInit, and not by NVML
                return False
    return True


def become_rank(task: NodeTask, local_rank: int, folder: Path, log: int, warm: bool) -> NoReturn:
    """Call in the forked child."""
    status = 1
    try:
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.environ.update(
            RANK=str(task.node_rank * task.ranks_per_node + local_rank),
            LOCAL_RANK=str(local_rank),
            GROUP_RANK=str(task.node_rank),
            WORLD_SIZE=str(task.world_size),
            LOCAL_WORLD_SIZE=str(task.ranks_per_node),
            LOCAL_SIZE=str(task.ranks_per_node),  # DeepSpeed's name for it
            MASTER_ADDR=task.master_address,
            MASTER_PORT=str(task.master_port),
        )
        os.environ.update(task.secrets)
        if task.launch.directory:
            os.chdir(task.launch.directory)
        else:
            with suppress(OSError):
                os.chdir(task.working_folder)
        argv = task.launch.spelled(folder, sys.executable)
        is_module = task.launch.command[:2] == (Python(), "-m")
        status = _run_module(argv[2:]) if warm and is_module else _exec(argv)
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def _run_module(argv: Sequence[str]) -> int:
    sys.argv = list(argv)
    try:
        runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as leaving:
        if isinstance(leaving.code, int | None):
            return leaving.code or 0
        sys.stderr.write(f"{leaving.code}\n")
        return 1
    return 0


def _exec(argv: list[str]) -> int:
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        sys.stderr.write(f"cannot run {argv[0]}: {error.strerror}\n")
        return 127
