"""Each kind of sandbox, around real processes that do real harm to a scratch folder."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.commands import write
from tests.support.kernels import AS_A_USER, allowing
from tests.support.ranks import ROOT
from tests.support.trainers.vandal import contents
from tuner.sandbox.hold import KINDS, kind_here, output_of
from tuner.sandbox.mounts import is_in_memory

pytestmark = pytest.mark.skipif(kind_here() != "overlay", reason="needs an overlay")
VANDAL = ROOT / "tests/support/trainers/vandal.py"
THEIRS = dict.fromkeys(("a", "b", "ckpt/a", "ckpt/b", "ckpt/old/a", "ckpt/old/b"), "three days")
HOLDER = """import json, os, sys
from pathlib import Path
from tuner.sandbox.hold import Hold, enter
kind, hold, scratch, here = *sys.argv[1:4], os.getcwd()
enter(kind, Hold(**json.loads(hold)), Path(scratch), here, sys.argv[4:])
os.chdir(here)
os.execvp(sys.argv[4], sys.argv[4:])
"""
USERS = pytest.mark.parametrize("user", [[], AS_A_USER], ids=["as it is", "no privilege"])


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    (tmp_path / "link").symlink_to("work")
    monkeypatch.chdir(tmp_path / "work")
    for name in ("HF_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write(THEIRS)


def held(kind, *command, before=(), **hold):
    with tempfile.TemporaryDirectory() as folder:
        (scratch := Path(folder, "scratch")).mkdir()
        words = [*before, sys.executable, "-P", "-c", HOLDER, kind, json.dumps(hold), scratch]
        done = subprocess.run([*words, *command], capture_output=True, text=True, timeout=120)
    return done.stdout + done.stderr


@USERS
@pytest.mark.parametrize("kind", KINDS)
def test_whatever_a_job_does_the_users_files_stay(kind, user, tmp_path):
    before = contents()
    jobs = [[sys.executable, VANDAL, "0", "torch"]]
    jobs += ([sys.executable, VANDAL, str(seed)] for seed in range(1, 8))
    seen = [held(kind, *job, before=user) for job in jobs]
    assert all(each.startswith("sees") for each in seen), seen
    killed = 'timeout -s KILL 0.5 "$@"; echo $?'
    assert "137" in held(kind, "sh", "-c", killed, "sh", *jobs[-1], "forever", before=user)
    assert contents() == before
    if kind == "overlay":  # and the job saw what it would have seen in place
        in_place = subprocess.run(jobs[1], capture_output=True, text=True).stdout
        assert json.loads(in_place[5:]) == json.loads(seen[1][5:])
        assert contents() != before


@USERS
@pytest.mark.parametrize("kind", KINDS)
def test_only_what_is_listed_and_the_caches_are_really_written(kind, user, tmp_path):
    line = """echo 1 > a; echo 1 > made/x; echo 1 >> log.txt; echo 1 > b; echo 1 > ckpt/b
        echo 1 > ~/.cache/huggingface/hub/x; echo 1 > ~/.cache/huggingface/token; mktemp
        echo 1 > indices/x; echo 1 > /dev/null"""
    hold = {"may_write": ["a", "made", "log.txt"], "outputs": ["ckpt/old"]}
    said = held(kind, "sh", "-c", line, before=user, caches=["indices", "ckpt", "."], **hold)
    files = (path for path in tmp_path.rglob("*") if path.is_file())
    assert {str(x.relative_to(tmp_path)) for x in files if x.read_text() == "1\n"} == {
        *("work/a", "work/made/x", "work/log.txt", "work/indices/x"),
        "home/.cache/huggingface/hub/x",
    }
    assert said.count("cannot create") == (0 if kind == "overlay" else 3)


def test_a_short_command_gives_its_output_and_changes_nothing():
    assert output_of(["sh", "-c", "rm a; ls"], 60).split() == ["b", "ckpt"]
    assert Path("a").exists()


def test_asking_fills_no_cache(tmp_path):
    line = "mkdir -p ~/.triton && echo half > ~/.triton/x && cat ~/.triton/x"
    assert held("overlay", "sh", "-c", line, fills_caches=False) == "half\n"
    assert not (tmp_path / "home").exists()


@USERS
def test_a_folder_with_a_mount_below_it_can_be_written_and_the_mount_too(user):
    Path("my data").mkdir()
    mounted = 'mount -t tmpfs x "my data"; echo 1 > "my data/x"; "$@"; ls "my data"; ls'
    before = ["unshare", "-Urm", "sh", "-c", mounted, "sh", *user]
    line = 'cat "my data/x" a; mv "my data/x" "my data/y"; rm -r ckpt/*; mkdir new; echo " done"'
    said = held("overlay", "sh", "-ec", line, before=before)
    assert said.splitlines() == ["1", "three days done", "x", "a", "b", "ckpt", "my data"]
    assert Path("ckpt/old/a").exists()


@USERS
def test_shared_memory_works_and_what_is_staged_there_stays(user):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as staged:
        Path(staged, "data").write_text("staged\n")
        line = f"cat {staged}/data; rm {staged}/data; : > {staged}.new; stat -fc %T /dev/shm"
        assert held("overlay", "sh", "-ec", line, before=user) == "staged\ntmpfs\n"
        assert (Path(staged, "data").exists(), Path(f"{staged}.new").exists()) == (True, False)


def test_a_service_is_reached_but_not_dockers():
    program = "import socket, sys; print(socket.socket(socket.AF_UNIX).connect_ex(sys.argv[1]))"
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        for name, is_reached in {"users.sock": True, "docker.sock": False}.items():
            with socket.create_server(f"{folder}/{name}", family=socket.AF_UNIX):
                said = held("overlay", sys.executable, "-c", program, f"{folder}/{name}")
                assert (int(said) == 0) == is_reached


@pytest.mark.skipif(is_in_memory(Path(tempfile.gettempdir())), reason="needs /tmp on a disk")
def test_what_is_thrown_away_goes_to_a_disk_or_else_to_capped_memory(monkeypatch):
    def room():
        blocks, size = held("overlay", "stat", "-fc", "%b %S", ".").split()
        return int(blocks) * int(size)

    disk = os.statvfs(tempfile.gettempdir())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if "overlay" not in subprocess.getoutput(f"stat -fc %T {tempfile.gettempdir()}"):
        assert room() == disk.f_blocks * disk.f_frsize
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    assert room() == pytest.approx(memory / 10, rel=0.01)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root to give a folder away")
def test_a_user_can_write_below_anothers_folder(tmp_path):
    tmp_path.chmod(0o755)
    os.chown(tmp_path, 4321, 4321)
    assert held("overlay", "sh", "-c", "echo 1 > ckpt/a; cat ckpt/a", before=AS_A_USER) == "1\n"


@pytest.mark.parametrize("kind", ["overlay", "landlock", None])
def test_the_best_kind_that_the_kernel_allows_is_found(kind):
    words = [*allowing(kind), sys.executable, "-m", "tuner.sandbox"]
    assert subprocess.check_output(words, text=True) == f"sandbox: {kind}\n"
