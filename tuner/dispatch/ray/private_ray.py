"""The head of a Ray of our own. It needs its token, reports to nobody and ends with its owner."""

import os
import secrets
import site
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tuner.dispatch.node.keeper import SupervisedProcess, owner_channel
from tuner.errors import TuneError

# Ray reads these as it is imported. The second keeps it from looking for a route to the internet.
LOOPBACK_ENV = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
NODE_ENV = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or under `uv run` it would package the working folder
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",
    "RAY_worker_oom_score_adjustment": "0",  # ranks inherit it
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # it would kill the agent for its ranks' memory
    # With Ray's defaults a cut link takes a minute to notice.
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "4000",
    "RAY_health_check_failure_threshold": "4",
}
START_TIMEOUT_S = 120
# Names the process on a node that has the user's environment, as it was before Ray changed it.
SHELL_PID = "RAY_TUNE_SHELL_PID"


class PrivateRay:
    """A Ray head that tune starts under a keeper, a process that kills it if tune dies.

    Create it before importing Ray: it puts its token in this process's environment.
    """

    def __init__(self, cpus: int, gpus: Sequence[str] = (), host: str = "127.0.0.1") -> None:
        os.environ.update(LOOPBACK_ENV, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
        if host == "127.0.0.1":  # a head here that is gone stays gone, and Ray would wait a minute
            os.environ.update(RAY_gcs_rpc_server_reconnect_timeout_s="10")
        self._head = SupervisedProcess.of_module(__name__, {**os.environ, **NODE_ENV})
        self._head.channel.send((cpus, list(gpus), host))

    def address(self) -> str:
        """Waits until the head is up, and returns its HOST:PORT."""
        with suppress(EOFError, OSError):
            if self._head.channel.poll(START_TIMEOUT_S):
                return str(self._head.channel.recv())
        reason = self._head.last_words() or f"no answer in {START_TIMEOUT_S} s"
        raise TuneError(f"Ray did not start on this machine: {reason}")

    def close(self) -> None:
        """Ends the head and all of its processes."""
        self._head.close()


def prepare_home(folder: Path) -> None:
    """Writes the file that keeps Ray from asking cloud metadata addresses where it runs.

    It takes effect only if `folder` is the HOME of Ray's processes.
    """
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")


def node_env(gpus: Sequence[str]) -> dict[str, str]:
    """Returns the environment variables for a Ray node that this process starts.

    Ray is told its GPUs, as it does not count MIG slices.
    """
    return NODE_ENV | {SHELL_PID: str(os.getpid()), "CUDA_VISIBLE_DEVICES": ",".join(gpus)}


def _run_head(scratch: Path) -> None:
    """Starts the Ray head, sends its address to the owner, and waits for the channel to close."""
    channel = owner_channel()
    cpus, gpus, host = channel.recv()
    prepare_home(scratch)
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=str(scratch), **node_env(gpus))
    import ray

    ray.init(
        address="local",
        num_cpus=cpus,
        num_gpus=len(gpus),
        object_store_memory=100 * 2**20,
        include_dashboard=False,
        log_to_driver=False,
        _node_ip_address=host,
        _temp_dir=str(scratch),
    )
    channel.send(ray.get_runtime_context().gcs_address)
    with suppress(EOFError):
        channel.recv()


if __name__ == "__main__":
    _run_head(Path(sys.argv[1]))
