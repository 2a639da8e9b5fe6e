"""The sandbox as a rank server uses it: around ranks, through kills, and behind a prefix."""

import signal
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from tests.support.commands import Reading, write
from tests.support.program import ProcessWatch, wait_until
from tests.support.trainers.vandal import contents
from tuner.command.launch import Launch
from tuner.command.outputs import with_outputs_in
from tuner.dispatch.gang import LocalGang
from tuner.sandbox.hold import Hold, kind_here, remove

pytestmark = pytest.mark.skipif(kind_here() != "overlay", reason="needs an overlay")
HALF_WAY = """import os, time
os.remove("ckpt")
open("cache/whole", "w").write("done")
files = open("cache/half", "w"), open("cache/log", "a"), open("listed/half", "w")
print("ready", os.path.dirname(os.environ["TUNE_SANDBOX"]), flush=True)
time.sleep(100)
"""
# What a daemon or srun does to a process: it gets the variables, and is no descendant.
ELSEWHERE = ("prlimit", "--locks=unlimited")


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write({"ckpt": "three days"})


def launch_of(script, hold=None, **more):
    hold = hold or Hold()
    return Launch((sys.executable, "-c", script), directory=str(Path.cwd()), hold=hold, **more)


def test_a_nodes_ranks_share_their_files_and_each_launch_starts_from_the_users(ranks):
    script = """import os, time
open(f"/dev/shm/rank{os.environ['RANK']}-of-a-test", "w")
while not all(os.path.exists(f"/dev/shm/rank{n}-of-a-test") for n in "01"): time.sleep(0.01)
if os.environ["RANK"] == "0": print(open("ckpt").read()); open("ckpt", "w"); open("saved", "w")
while not os.path.exists("saved"): time.sleep(0.01)
"""
    for _ in range(2):
        ended = ranks.run(2, launch_of(script), timeout_s=20)
        assert (ended.statuses, ended.logs[0]) == ({0: 0, 1: 0}, "three days\n")


def test_the_folders_that_a_captured_script_made_are_there_and_are_thrown_away(ranks):
    launch = launch_of("open('runs/new/train.log', 'w')", env={"TUNE_FOLDERS": "logs\nruns/new"})
    assert (ranks.run(1, launch).statuses, [*contents()]) == ({0: 0}, ["ckpt"])


@pytest.mark.parametrize("victim", ["none", "rank server", "all"])
def test_a_killed_launch_leaves_the_users_files_and_no_half_of_a_cache(victim):
    watch, own = ProcessWatch(), LocalGang()
    launch = launch_of(HALF_WAY, Hold(("listed",), ("cache",)))
    own.start(launch)
    while not (messages := own.poll()):
        pass
    said = messages[0]
    scratch = Path(said.data.decode().split()[1]).parent
    keeper, server, *others = watch.alive()
    for process in {"none": [], "rank server": [server], "all": [keeper, server, *others]}[victim]:
        with suppress(psutil.Error):
            process.send_signal(signal.SIGKILL)
    if victim == "none":
        list(own.stop())
    own.release()
    wait_until(lambda: not watch.alive(), 20)
    assert Path("ckpt").read_text() == "three days"
    if victim == "all":
        remove(scratch)
    else:
        assert {*contents()} == {
            *("ckpt", "cache", "cache/whole", "cache/log", "listed", "listed/half")
        }
        assert not scratch.exists()


@pytest.mark.parametrize(
    ("prefix", "said"),
    [(("nice",), "ran"), (ELSEWHERE, "the prefix starts it outside the sandbox")],
)
def test_a_rank_behind_a_prefix_runs_only_if_it_is_held(ranks, prefix, said):
    ended = ranks.run(1, launch_of("print('ran')", prefix=prefix))
    assert said in ended.logs[0]
    assert ("ran\n" in ended.logs[0]) == (said == "ran")


def test_a_python_that_the_job_starts_elsewhere_ends_before_its_script(ranks):
    words = [*ELSEWHERE, sys.executable, "-c", "print('ran')"]
    script = f"import subprocess; subprocess.run({words})"
    (line,) = ranks.run(1, launch_of(script, probe={})).logs[0].splitlines()
    assert "the job started it outside the sandbox" in line


@pytest.mark.parametrize(
    ("words", "moved"),
    [
        ("--save a --outdir=b -o c --ckptPath d trainer.default_root_dir=e", "abcde"),
        ("--save-interval 5 --log-level info --logger wandb --checkpoint full --out true", ""),
        ("--data_dir a --config_path b --load c/ --resume_from d/ --log-file /dev/null", ""),
        ("--save listed/a --out b", "b"),
    ],
)
def test_where_writes_are_refused_the_named_outputs_go_to_scratch(tmp_path, words, moved):
    launch = Launch(tuple(words.split()), {"OUT_DIR": "v", "PYTHONPATH": "runs"}, directory="/w")
    new = with_outputs_in(tmp_path, replace(launch, hold=Hold(("listed",))))
    changed = [x for x in (*new.command, *new.env.values()) if f"{tmp_path}/outputs/w/" in x]
    assert [word[-1] for word in changed] == [*moved, "v"]


def test_megatron_adds_its_indices_to_the_caches_and_an_export_is_not_held():
    write({"data/web.idx": "", "megatron/core/datasets/Makefile": ""})
    command = f"""{sys.executable} pretrain_gpt.py --num-layers 8 --hidden-size 1024
        --num-attention-heads 8 --seq-length 2048 --micro-batch-size 1 --global-batch-size 64
        --save out --data-path 0.5 data/web 0.5 data/missing"""
    hold = Reading.of(command).launch("search").hold
    assert hold == Hold((), ("megatron/core/datasets", "data/web/cache"), ("out",))
    assert Reading.of(f"{command} --data-cache-path i").launch("search").hold.caches[-1] == "i"
    assert Reading.of(command).launch("export").hold is None
