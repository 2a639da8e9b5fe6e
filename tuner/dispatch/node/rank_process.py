"""Starting one rank: fork, then run the module in place if it is preloaded, or else exec."""

import ctypes
import os
import runpy
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from string import Template
from typing import NoReturn

from tuner.command.launch import PROBE_FOLDER, Launch, Python, placement
from tuner.command.secrets import REFERENCE, revealed
from tuner.dispatch.node.messages import NodeTask
from tuner.dispatch.node.rank_log import RankLog
from tuner.probe import CHANNEL
from tuner.sandbox.hold import VERIFIED


def can_fork() -> bool:
    """Returns False if this process has initialised CUDA, which would be broken in a fork."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return True
    # Before cuInit this fails with CUDA_ERROR_NOT_INITIALIZED, and starts nothing.
    return bool(driver.cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p())))


def rank_variables(task: NodeTask, local_rank: int) -> dict[str, str]:
    """Returns a rank's environment variables, such as RANK."""
    if task.launch.is_alone:
        return {}
    place = {
        **placement(task.first_rank + local_rank, task.ranks_per_node, task.world_size),
        "MASTER_ADDR": task.master_address,
        "MASTER_PORT": task.master_port,
    }
    gpus = dict(enumerate(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    launch_env = {
        name: Template(text).substitute(place, own_gpu=gpus.get(local_rank, ""))
        for name, text in task.launch.rank_env.items()
    }
    return {name: str(value) for name, value in place.items()} | launch_env


def rank_words(launch: Launch, folder: Path, own_python: str, local_rank: int) -> list[str]:
    """Returns a rank's command. Behind a prefix, a held one first verifies that it still is."""
    words = launch.spelled(folder, own_python, str(local_rank))
    if launch.hold and (length := len(launch.prefix)):
        words[length:length] = VERIFIED
    return words


def become_rank(
    task: NodeTask, local_rank: int, folder: Path, log: RankLog, warm: bool
) -> NoReturn:
    """Turns a forked child into a rank, and exits with the trainer's status.

    `folder` holds the launch's files, and `log` takes the rank's output and reports. If
    `warm`, a `python -m` command runs in this process, where its module is already imported.
    """
    status = 1
    try:
        os.dup2(log.descriptor, 1)
        os.dup2(log.descriptor, 2)
        os.environ[CHANNEL] = str(log.channel)
        os.environ.update(rank_variables(task, local_rank))
        os.environ.update(task.secrets)
        with_secrets = {k: v for k, v in task.launch.env.items() if REFERENCE.search(v)}
        os.environ.update({k: revealed(v, os.environ) for k, v in with_secrets.items()})
        os.environ.update(task.launch.probe_env(folder, os.environ))
        if task.launch.directory:
            os.chdir(task.launch.directory)
        else:
            with suppress(OSError):
                os.chdir(task.working_folder)
        # A captured script made these in its own sandbox.
        for made in (
            task.launch.env.get("TUNE_FOLDERS", "").splitlines() if task.launch.hold else ()
        ):
            with suppress(OSError):
                Path(made).mkdir(parents=True, exist_ok=True)
        words = rank_words(task.launch, folder, sys.executable, local_rank)
        argv = [revealed(word, os.environ) for word in words]
        is_module = task.launch.command[:2] == (Python(), "-m")
        if warm and is_module and task.launch.probe is not None:  # this Python has already started
            sys.path.insert(0, str(folder / PROBE_FOLDER))
            runpy.run_path(str(folder / PROBE_FOLDER / "sitecustomize.py"))
        status = _run_module(argv[2:]) if warm and is_module else _exec(argv)
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def _run_module(argv: Sequence[str]) -> int:
    """Runs a module in this process as `python -m` would, and returns its exit status."""
    sys.argv = list(argv)
    try:
        runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as exited:
        if isinstance(exited.code, int | None):
            return exited.code or 0
        sys.stderr.write(f"{exited.code}\n")
        return 1
    return 0


def _exec(argv: list[str]) -> int:
    """Replaces this process with the command. Returns 127, as a shell does, if that fails."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec would keep that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        sys.stderr.write(f"cannot run {argv[0]}: {error.strerror}\n")
        return 127
