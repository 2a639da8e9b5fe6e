"""Output that nobody reads, or that cannot be written."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support.program import TUNE
from tests.support.sleeping import write_sleeping_spec

PLAN = [*TUNE, "plan", "gpt-tiny", "--gpus", "2", "--hardware", "a100-80g"]
PRINTS = """
import sys
from tuner.cli.streams import outlast_readers
outlast_readers()
for _ in range(3):
    print("x" * 100_000, file=getattr(sys, sys.argv[1]))
sys.exit(7)
"""


@contextmanager
def lost(kind):
    """A descriptor on which every write fails."""
    if kind == "full disk":
        near = os.open("/dev/full", os.O_WRONLY)
    else:
        far, near = os.pipe() if kind == "pipe" else os.openpty()
        os.close(far)
    try:
        yield near
    finally:
        os.close(near)


@pytest.mark.parametrize(
    ("stream", "kind"),
    [
        *(("stdout", kind) for kind in ("pipe", "terminal")),
        *(("stderr", kind) for kind in ("pipe", "terminal", "full disk")),
    ],
)
def test_the_program_goes_on_to_its_own_exit_status(stream, kind):
    with lost(kind) as descriptor:
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, stream: descriptor}
        done = subprocess.run([sys.executable, "-c", PRINTS, stream], **streams)
    assert done.returncode == 7
    assert not (done.stdout)
    assert not (done.stderr)


def test_a_result_that_a_full_disk_loses_is_an_error():
    with lost("full disk") as descriptor:
        done = subprocess.run(PLAN, stdout=descriptor, stderr=subprocess.PIPE, text=True)
    message = "tune: stdout: No space left on device. Fix that and run the command again.\n"
    assert (done.returncode, done.stderr) == (2, message)


def test_a_study_whose_pipe_is_closed_goes_on_to_its_launch_script(ray_cluster, tmp_path):
    own = ("--gpus", "1", "--device", "cpu", "--trials", "1", "--address", ray_cluster.address)
    command = [*TUNE, "run", *write_sleeping_spec(tmp_path), *own]
    with lost("pipe") as pipe:
        env = os.environ | ray_cluster.env
        done = subprocess.run(command, cwd=tmp_path, env=env, stdout=pipe, stderr=pipe, timeout=300)
    assert done.returncode == 0
    assert "sleeper.py" in (tmp_path / "s/launch.sh").read_text()
