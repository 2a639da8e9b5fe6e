import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from tests.support.program import ProcessWatch, wait_until
from tests.support.ranks import ROOT
from tuner.command.launch import File, Launch


def test_any_command_is_a_trial_with_its_files_and_its_rank(ranks):
    script = 'echo "$RANK/$WORLD_SIZE $(cat "$0") $1"; exit "$((RANK * 3))"'
    ended = ranks.run(2, Launch(("bash", "-c", script, File("a b"), "$x"), files={"a b": "text"}))
    assert ended.logs == {0: "0/2 text $x\n", 1: "1/2 text $x\n"}
    assert ended.statuses[1] == 3


def test_a_missing_program_is_named(ranks):
    assert "cannot run no-such-program" in ranks.run(1, Launch(("no-such-program",))).logs[0]


FORKING = """
import ctypes, pynvml
from tuner.dispatch.node.rank_process import can_fork
print(can_fork())
pynvml.nvmlInit()
driver = ctypes.CDLL("libcuda.so.1")
print(can_fork())
driver.cuInit(0)
print(can_fork())
"""


def test_only_an_initialised_cuda_prevents_a_fork(describe_machine):
    env = os.environ | describe_machine(has_runtime=False).env
    said = subprocess.check_output([sys.executable, "-c", FORKING], env=env, cwd=ROOT, text=True)
    assert said.split() == ["True", "True", "False"]


OWNER = """
from tests.support.ranks import Launch, Ranks
escape = 'trap "" TERM; (setsid sleep 600 &); touch "$0/$RANK"; sleep 600'
Ranks().run(2, Launch(("bash", "-c", escape, __import__("sys").argv[1])))
"""


def test_daemons_and_scratch_files_end_with_a_killed_owner(tmp_path):
    watch = ProcessWatch()
    owner = subprocess.Popen([sys.executable, "-c", OWNER, tmp_path], cwd=ROOT)
    wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
    commands = [process.cmdline() for process in watch.alive()]
    scratch = next(
        words[-1] for words in commands if words[-2].endswith("rank_server") and "-m" in words[-3:]
    )
    assert ["sleep", "600"] in commands
    owner.kill()
    owner.wait()
    wait_until(lambda: not watch.alive(), timeout_s=10)
    assert not os.path.exists(scratch)  # noqa: PTH110


def test_ranks_and_daemons_end_when_the_owner_and_its_helpers_are_killed_at_once(tmp_path):
    watch = ProcessWatch()
    bystander = subprocess.Popen(["sleep", "601"], start_new_session=True)
    owner = subprocess.Popen([sys.executable, "-c", OWNER, tmp_path], cwd=ROOT)
    try:
        wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
        time.sleep(1)  # a keeper looks for new groups five times a second
        ours = [each for each in watch.alive() if each.name().startswith("python")]
        scratch = next(each.cmdline()[-1] for each in ours if "tune-" in each.cmdline()[-1])
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in ours:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
        wait_until(lambda: [each.pid for each in watch.alive()] == [bystander.pid], timeout_s=10)
        shutil.rmtree(scratch)
    finally:
        for process in (owner, bystander):
            process.kill()
            process.wait()
