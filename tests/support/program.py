"""The `tune` program, run as a user runs it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tuner.dispatch.node.descendants import adopt_orphans

TUNE = [sys.executable, "-P", "-m", "tuner"]


def tune(*arguments, cwd=None, env=None, status=0, inside=()):
    done = subprocess.run(
        [*inside, *TUNE, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def status_of(study):
    return json.loads(tune("status", study, "--json").stdout)


def shellcheck(path):
    program = Path(sys.executable).with_name("shellcheck")
    done = subprocess.run([program, path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def trainer_lines(text):
    marked = (line.partition("[trials] ")[2] for line in text.splitlines())
    return [json.loads(line) for line in marked if line]


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class ProcessWatch:
    """Sees every process started from here on, since as a subreaper it inherits the orphans."""

    def __init__(self):
        adopt_orphans()
        self._earlier = set(psutil.Process().children())

    def alive(self):
        found = []
        for child in set(psutil.Process().children()) - self._earlier:
            with suppress(psutil.NoSuchProcess):
                found += [child, *child.children(recursive=True)]
        return [process for process in found if is_alive(process.pid)]


@contextmanager
def running_tune(*arguments, cwd, env=None, inside=()):
    """Its output goes to a file, whose path is its `log`."""
    log = Path(tempfile.mkstemp(dir=cwd, prefix="output-")[1])
    with log.open("wb") as file:
        command = [*inside, *TUNE, *map(str, arguments)]
        driver = subprocess.Popen(
            command, cwd=cwd, env=os.environ | (env or {}), stdout=file, stderr=file
        )
    driver.log = log
    try:
        yield driver
    finally:
        driver.kill()
        driver.wait()


def listening(processes):
    """The addresses at which they take connections."""
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            sockets = process.net_connections()
            found |= {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    return {address.removeprefix("::ffff:") for address in found}
